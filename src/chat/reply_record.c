/* Recording an answer, and storing it in the token memo as the message that a client will send back. */
#include "chat/reply_record.h"

#include "chat/history.h"
#include "chat/markers.h"
#include "json/json.h"

#include <stdlib.h>

void mr_reply_record_start(mr_reply_record *record, const moraine_model *model, const mr_turn_setup *setup) {
    const mr_chat *chat = setup->chat;
    uint64_t scope;
    /* A continued message is among the tokens but not among the events. */
    if (!setup->memo || !chat || !mr_token_memo_scope(chat, &scope) ||
        (chat->continue_last && chat->messages[chat->message_count - 1].role == MR_ROLE_ASSISTANT))
        return;
    const moraine_tokens *prompt = &setup->prompt->tokens;
    moraine_token turn_start = moraine_token_find(model, MR_TURN_START);
    size_t before = prompt->count;
    while (before > 0 && prompt->ids[before - 1] != turn_start)
        before--;
    record->context = mr_token_memo_hash(scope, prompt->ids, before);
    record->answer_id = chat->answer_id;
    record->formatted = setup->rules.json;
    record->origin = setup->prompt->origin;
    if (moraine_tokens_append(&record->tokens, prompt->ids + before, prompt->count - before, NULL) ==
        MORAINE_OK)
        record->memo = setup->memo;
}

void mr_reply_record_token(mr_reply_record *record, moraine_token token) {
    if (record->memo && moraine_tokens_append(&record->tokens, &token, 1, NULL) != MORAINE_OK)
        mr_reply_record_drop(record);
}

void mr_reply_record_event(mr_reply_record *record, const mr_chat_event *event) {
    if (event->kind == MR_EVENT_CALL_CUT)
        mr_reply_record_drop(record);
    if (!record->memo)
        return;
    mr_buffer_append(event->kind == MR_EVENT_REASONING ? &record->reasoning
                     : event->kind == MR_EVENT_TEXT    ? &record->text
                                                       : &record->calls,
                     event->text);
    if (event->kind == MR_EVENT_CALL || event->kind == MR_EVENT_CALL_END)
        mr_buffer_append(&record->calls, (mr_text){"", 1});
    record->call_count += event->kind == MR_EVENT_CALL_END;
}

void mr_reply_record_keep(mr_reply_record *record) {
    if (!record->memo || record->reasoning.failed || record->text.failed || record->calls.failed)
        return;
    mr_tool_call *calls = calloc(record->call_count + 1, sizeof *calls);
    if (!calls)
        return;
    const char *next = record->calls.data;
    bool whole = true;
    for (size_t i = 0; whole && i < record->call_count; i++) {
        calls[i].name = mr_text_of(next);
        mr_text arguments = mr_text_of(next + calls[i].name.length + 1);
        next += calls[i].name.length + arguments.length + 2;
        whole = mr_json_parse(arguments, "", &calls[i].arguments, NULL) == MORAINE_OK;
    }
    const mr_message answer = {
        .role = MR_ROLE_ASSISTANT,
        .content = mr_buffer_text(&record->text),
        .reasoning = mr_buffer_text(&record->reasoning),
        .calls = calls,
        .call_count = record->call_count,
        .answer_id = record->answer_id,
    };
    /* A schema can dictate any text, such as one in another client's history, and gets it spelt oddly. Only
     * the ids of calls, or the model's own reasoning, show that such an answer is the client's. */
    const bool dictated = record->formatted && !answer.call_count && !mr_trim(answer.reasoning).length;
    if (whole && !dictated)
        mr_token_memo_store_reply(record->memo, record->context, &answer, &record->tokens);
    if (whole)
        mr_token_memo_store_tools(record->memo, record->origin, &answer);
    for (size_t i = 0; i < record->call_count; i++)
        json_object_put(calls[i].arguments);
    free(calls);
}

void mr_reply_record_drop(mr_reply_record *record) {
    moraine_tokens_free(&record->tokens);
    mr_buffer_free(&record->reasoning);
    mr_buffer_free(&record->text);
    mr_buffer_free(&record->calls);
    *record = (mr_reply_record){0};
}
