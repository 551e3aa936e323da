/* moraine tokenize: the token ids of a text or a conversation. */
#include "chat/document.h"
#include "chat/render.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/io/files.h"
#include "cli/session/session.h"
#include "json/json.h"

/* Refuses keys that would change a request's prompt but are not read here. Keys such as `temperature` are
 * ignored. */
static moraine_status check_keys(json_object *root, const char *name, moraine_error *error) {
    static const char *const unread[] = {
        "system", "chat_template", "chat_template_kwargs", "documents", "functions", "thinking", "think"};
    for (size_t i = 0; i < MR_COUNT(unread); i++)
        if (json_object_is_type(root, json_type_object) && json_object_object_get(root, unread[i]))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "%s has `%s`, which --chat does not read: use `messages`, `tools`, "
                           "`enable_thinking` and `reasoning_effort`",
                           name, unread[i]);
    return MORAINE_OK;
}

static moraine_status render_chat(const moraine_model *model, mr_text json, const char *name,
                                  moraine_tokens *tokens, moraine_error *error) {
    json_object *root = NULL;
    mr_document *document = NULL;
    MR_TRY(mr_json_parse(json, name, &root, error));
    moraine_status status = check_keys(root, name, error);
    if (status == MORAINE_OK)
        status = mr_document_read(root, &document, error);
    if (status == MORAINE_OK)
        status = mr_prompt_render(model, mr_document_chat(document), tokens, error);
    mr_document_free(document);
    json_object_put(root);
    return status;
}

static moraine_status tokenize(const moraine_model *model, const mr_settings *settings,
                               moraine_tokens *tokens, moraine_error *error) {
    const char *chat_file = settings->chat_file;
    mr_buffer input = {0};
    moraine_status status =
        chat_file ? mr_input_read(chat_file, &input, error) : mr_session_read_prompt(settings, &input, error);
    if (status == MORAINE_OK && chat_file)
        status = mr_input_refuse_piped("--chat", error);
    mr_text text = mr_buffer_text(&input);
    if (status == MORAINE_OK)
        status = chat_file
                     ? render_chat(model, text, mr_input_name(chat_file), tokens, error)
                     : moraine_tokenize(model, text.data, text.length, settings->special, tokens, error);
    mr_buffer_free(&input);
    return status;
}

static moraine_status print_json(const moraine_tokens *tokens, moraine_error *error) {
    mr_buffer report = {0};
    mr_put(&report, "[");
    for (size_t i = 0; i < tokens->count; i++)
        MR_PUT(&report, ", ?", (uint64_t)tokens->ids[i]);
    mr_put(&report, "]");
    return mr_console_print_json(&report, error);
}

/* Quoted as in C, since a token may hold part of a character. */
static void print_piece(mr_text text) {
    putchar('"');
    while (text.length) {
        int32_t code;
        size_t size = mr_utf8_next(text, &code);
        if (code == '\n' || code == '"' || code == '\\')
            printf("\\%c", code == '\n' ? 'n' : code);
        else if ((code >= ' ' && code < 0x7f) || code >= 0xa0)
            fwrite(text.data, 1, size, stdout);
        else
            for (size_t i = 0; i < size; i++)
                printf("\\x%02x", (unsigned char)text.data[i]);
        text = mr_text_skip(text, size);
    }
    putchar('"');
}

static void print_pieces(const moraine_model *model, const moraine_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++) {
        mr_text text;
        text.data = moraine_token_text(model, tokens->ids[i], &text.length);
        printf("%d\t", tokens->ids[i]);
        print_piece(text);
        putchar('\n');
    }
}

static void print_ids(const moraine_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        printf("%s%d", i ? " " : "", tokens->ids[i]);
    putchar('\n');
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    moraine_tokens tokens = {0};
    moraine_status status = tokenize(model, settings, &tokens, error);
    if (status == MORAINE_OK) {
        if (settings->json)
            status = print_json(&tokens, error);
        else if (settings->pieces)
            print_pieces(model, &tokens);
        else
            print_ids(&tokens);
    }
    moraine_tokens_free(&tokens);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (!!settings->prompt + !!settings->prompt_file + !!settings->chat_file > 1)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give only one of --prompt, --prompt-file and --chat");
    if (settings->json && settings->pieces)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give only one of --json and --pieces");
    if (settings->chat_file && settings->special)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--special does not go with --chat: messages are always text");
    return MORAINE_OK;
}

const mr_handler mr_tokenize_handler = {.check = check, .run = run};
