/* A copy of an answer's tokens and events, made while it is generated, for the token memo. */
#ifndef MR_CHAT_REPLY_RECORD_H
#define MR_CHAT_REPLY_RECORD_H

#include "chat/turn.h"

/* All zeros records nothing. */
typedef struct mr_reply_record {
    mr_token_memo *memo;
    uint64_t context, answer_id;
    mr_tools_origin origin;
    moraine_tokens tokens; /* from the one after the turn's start */
    mr_buffer reasoning, text;
    mr_buffer calls; /* for each its name and its arguments, and a zero byte after both */
    size_t call_count;
    bool formatted; /* the request chose a JSON format */
} mr_reply_record;

void mr_reply_record_start(mr_reply_record *record, const moraine_model *model, const mr_turn_setup *setup);
void mr_reply_record_token(mr_reply_record *record, moraine_token token);
void mr_reply_record_event(mr_reply_record *record, const mr_chat_event *event);
void mr_reply_record_keep(mr_reply_record *record);
/* Frees it, and records no more. */
void mr_reply_record_drop(mr_reply_record *record);

#endif
