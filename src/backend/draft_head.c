/* The draft head: the rows of the output head for the tokens of a draft vocabulary. */
#include "backend/weights.h"

#include <string.h>

mr_matrix mr_draft_head(const mr_weights *weights) {
    mr_matrix head = weights->output;
    head.rows = weights->dims.mtp_layers ? weights->draft_vocab_size : 0;
    return head;
}

moraine_status mr_draft_head_read(const mr_weights *weights, uint64_t offset, uint64_t bytes, uint8_t *to,
                                  moraine_error *error) {
    const mr_matrix *output = &weights->output;
    while (bytes) {
        const moraine_token *token = weights->draft_vocab + offset / output->row_bytes;
        const uint64_t within = offset % output->row_bytes;
        uint64_t run = output->row_bytes - within; /* neighbours come in one read */
        for (const moraine_token *last = token; run < bytes && last[1] == last[0] + 1; last++)
            run += output->row_bytes;
        run = MR_MIN(run, bytes);
        const uint8_t *from = output->data + (size_t)*token * output->row_bytes + within;
        if (output->file)
            MR_TRY(mr_file_read(output->file, from, run, to, error));
        else
            memcpy(to, from, run);
        offset += run;
        to += run;
        bytes -= run;
    }
    return MORAINE_OK;
}
