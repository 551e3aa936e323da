#include "server/allowance.h"

#include "base/numbers.h"
#include "base/os_process.h"

#define ALLOWANCE (512 * MR_MIB)
#define MOST_SHARE (384 * MR_MIB) /* so that any request fits by itself, and small ones beside it */
#define WORTH_TRIMMING (32 * MR_MIB)

/* Text is in the body, its tree, a message, the prompt and the tokenizer. The rest is json-c's nodes, which a
 * tool has twice. */
enum { COPIES = 5, OBJECT_BYTES = 2048, ARRAY_BYTES = 384, VALUE_BYTES = 96 };

/* Marks inside strings count too, since a call's arguments are JSON in a string. */
size_t mr_allowance_weigh(mr_text piece) {
    size_t bytes = COPIES * piece.length;
    for (size_t i = 0; i < piece.length; i++) {
        const char c = piece.data[i];
        bytes += c == '{' ? OBJECT_BYTES : c == '[' ? ARRAY_BYTES : c == ',' ? VALUE_BYTES : 0;
    }
    return bytes;
}

bool mr_allowance_take(mr_allowance *allowance, size_t *share, size_t bytes, mr_fault *fault) {
    bytes = MR_MIN(bytes, MOST_SHARE - *share);
    for (size_t taken = allowance->taken; taken + bytes <= ALLOWANCE;) {
        if (atomic_compare_exchange_weak(&allowance->taken, &taken, taken + bytes)) {
            *share += bytes;
            return true;
        }
    }
    mr_fault_set(fault, 429, "bodies_too_large", "too many large requests at once: try again shortly");
    return false;
}

void mr_allowance_give_back(mr_allowance *allowance, size_t *share, size_t kept) {
    kept = MR_MIN(kept, *share);
    if (*share - kept >= WORTH_TRIMMING) /* or each thread's heap would keep the most that it ever held */
        mr_process_trim_heap();
    atomic_fetch_sub(&allowance->taken, *share - kept);
    *share = kept;
}
