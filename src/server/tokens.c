/* /tokenize, /detokenize, /apply-template and the counts of tokens. They need no engine, and so work while
 * the model loads. */
#include "base/work.h"
#include "server/internal.h"

enum { MAX_PIECES = 1 << 20 };
enum { ID_BYTES = 8, PIECE_BYTES = 32 }; /* in a reply */

static void check_count(const moraine_tokens *tokens, mr_http_error *http_error) {
    if (tokens->count > MR_MAX_COUNTED_TOKENS)
        mr_http_error_set(http_error, 400, "context_length_exceeded",
                          "the text has over %d tokens, and no more are counted: send less",
                          MR_MAX_COUNTED_TOKENS);
}

/* A piece that is not whole characters is a list of bytes. */
static void put_piece(const moraine_model *model, moraine_token token, mr_buffer *out) {
    mr_text piece = mr_token_text(model, token);
    int32_t code = 0;
    for (size_t at = 0; at < piece.length && code >= 0;)
        at += mr_utf8_next(mr_text_skip(piece, at), &code);
    MR_PUT(out, ",{'id':?,'piece':", token);
    if (code >= 0)
        MR_PUT(out, "?", piece.length ? piece : mr_text_of(""));
    else
        mr_put_bytes(piece, out);
    mr_put(out, "}");
}

void mr_handle_tokenize(mr_http_request *request) {
    const moraine_model *model = request->server->setup.model;
    mr_field body = mr_field_parse(request->body, &request->error);
    mr_field content = mr_field_member(&body, "content"), prompt = mr_field_member(&body, "prompt");
    mr_refuse_unsupported(&body, MR_IN_TOKENIZE);
    if (content.value && prompt.value && !json_object_equal(content.value, prompt.value))
        mr_field_refuse(&prompt, "differs from `content`: send one of them");
    bool special = true, pieces = false;
    mr_get_flag(&body, "parse_special", &special);
    mr_get_flag(&body, "with_pieces", &pieces);
    moraine_tokens tokens = {0};
    const mr_field *text = prompt.value && !content.value ? &prompt : &content;
    mr_read_tokens(model, text, special, &tokens);
    check_count(&tokens, &request->error);
    if (pieces && tokens.count > MAX_PIECES)
        mr_field_refuse(text, "has %zu tokens, but `with_pieces` takes at most %d: send it in parts",
                        tokens.count, MAX_PIECES);
    mr_work_reserve(tokens.count * (pieces ? PIECE_BYTES : ID_BYTES));
    MR_PUT(&request->out, "{'count':?,'tokens':[", tokens.count);
    for (size_t i = 0; i < tokens.count && !request->error.status && mr_work_step(1); i++) {
        if (pieces)
            put_piece(model, tokens.ids[i], &request->out);
        else
            MR_PUT(&request->out, ",?", tokens.ids[i]);
    }
    mr_put(&request->out, "]}");
    moraine_tokens_free(&tokens);
    json_object_put(body.value);
}

void mr_handle_detokenize(mr_http_request *request) {
    const moraine_model *model = request->server->setup.model;
    mr_field body = mr_field_parse(request->body, &request->error), list = mr_field_member(&body, "tokens");
    if (!list.value)
        mr_field_refuse(&list, "is missing: it must be a list of token ids");
    mr_buffer text = {0};
    for (size_t i = 0; i < mr_field_count(&list); i++) {
        mr_field item = mr_field_item(&list, i);
        int64_t id;
        if (!mr_field_integer(&item, 0, moraine_model_describe(model)->vocabulary - 1, &id))
            continue;
        const mr_text piece = mr_token_text(model, (moraine_token)id);
        if (mr_work_reserve(2 * piece.length)) /* a token can be far longer than its id */
            mr_buffer_append(&text, piece);
    }
    MR_PUT(&request->out, "{'content':?}", mr_buffer_text(&text));
    request->out.failed |= text.failed;
    mr_buffer_free(&text);
    json_object_put(body.value);
}

/* Free `prompt` even if there is an error. */
static void render(mr_http_request *request, mr_prompt *prompt) {
    mr_server *server = request->server;
    mr_query query;
    moraine_error error;
    *prompt = (mr_prompt){0};
    mr_query_open(&query, &server->defaults, request->body, &request->error);
    request->api->read(&query);
    if (mr_query_finish(&query))
        mr_http_error_check(&request->error,
                            mr_prompt_make(server->setup.model, server->memo, &query.chat, prompt, &error),
                            &error);
    check_count(&prompt->tokens, &request->error);
    mr_query_free(&query);
}

void mr_handle_template(mr_http_request *request) {
    mr_prompt prompt;
    render(request, &prompt);
    MR_PUT(&request->out, "{'prompt':?}", mr_buffer_text(&prompt.text));
    mr_prompt_free(&prompt);
}

void mr_handle_count(mr_http_request *request) {
    mr_prompt prompt;
    render(request, &prompt);
    MR_PUT(&request->out, "{'input_tokens':?", prompt.tokens.count);
    mr_put(&request->out, request->api == &mr_responses_api ? ",'object':'response.input_tokens'}" : "}");
    mr_prompt_free(&prompt);
}
