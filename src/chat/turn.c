/* A turn's state machine: which tokens each phase allows, and where each token leads. */
#include "chat/turn_internal.h"

/* ---- What may come next ---- */

bool mr_turn_is_constrained(const mr_turn *turn) {
    return turn->structured || turn->tools.call || turn->bans_calls || turn->thinks ||
           (turn->may_call && turn->single_call);
}

static void ban(mr_turn *t, moraine_token token) {
    t->mask[token / 64] &= ~((uint64_t)1 << token % 64);
}

static const uint64_t *allowed_in_text(mr_turn *t) {
    if (!t->bans_calls && !t->must_answer)
        return NULL;
    memset(t->mask, 0xff, t->vocab->words * sizeof *t->mask);
    t->mask[t->vocab->words - 1] >>= t->vocab->words * 64 - t->vocab->vocabulary;
    if (t->bans_calls)
        ban(t, t->call_start);
    if (t->must_answer) {
        ban(t, t->turn_end);
        ban(t, t->text_end);
    }
    return t->mask;
}

/* What the matcher allows if `matched`, and `extra` unless it is -1. */
static const uint64_t *only(mr_turn *t, bool matched, moraine_token extra) {
    if (matched)
        mr_matcher_fill_mask(t->matcher, t->vocab, t->mask);
    else
        memset(t->mask, 0, t->vocab->words * sizeof *t->mask);
    size_t word = 0;
    while (extra < 0 && word < t->vocab->words && !t->mask[word])
        word++;
    if (word == t->vocab->words)
        extra = t->turn_end; /* taking it reports the failure */
    if (extra >= 0)
        mr_mask_set(t->mask, extra);
    return t->mask;
}

const uint64_t *mr_turn_allowed(mr_turn *turn) {
    mr_turn *t = turn;
    if (t->forced_count)
        return only(t, false, t->forced[t->forced_count - 1]);
    switch (t->phase) {
    case TEXT:
        return allowed_in_text(t);
    case STRUCTURED_START:
        return only(t, t->json != NULL, t->may_call ? t->call_start : -1);
    case JSON:
        return only(t, true, mr_matcher_complete(t->matcher) ? t->turn_end : -1);
    case CALL:
        return t->tools.call ? only(t, true, mr_matcher_complete(t->matcher) ? t->call_end : -1) : NULL;
    case AFTER_CALL:
        only(t, false, t->turn_end);
        if (!t->single_call)
            mr_mask_set(t->mask, t->newline);
        return t->mask;
    default:
        return NULL;
    }
}

static void force(mr_turn *t, moraine_token token) {
    t->forced[t->forced_count++] = token;
}

static void force_blank_line(mr_turn *t) {
    force(t, t->blank_line >= 0 ? t->blank_line : t->newline);
    if (t->blank_line < 0)
        force(t, t->newline);
}

/* ---- Taking tokens ---- */

static void take_text(mr_turn *t, mr_text bytes) {
    for (size_t i = 0; i < bytes.length && t->outcome.ending != MR_ENDING_STOP_STRING; i++) {
        char byte = bytes.data[i];
        mr_code_spans_take(&t->code_spans, byte);
        bool is_markup = byte == '\n' && !t->events.verbatim && !t->events.begun && !t->stops.held.length &&
                         !t->events.character_length;
        if (!is_markup && mr_stops_take(&t->stops, byte, &t->events, &t->outcome.stop))
            t->outcome.ending = MR_ENDING_STOP_STRING;
    }
}

/* A special token that counts as text. From the memo, it would make a client's text a special token. */
static void take_as_text(mr_turn *t, moraine_token token) {
    if (t->record.memo && mr_token_is_added(t->vocab->model, token))
        mr_reply_record_drop(&t->record);
}

static void call_to_text(mr_turn *t) {
    mr_reply_record_drop(&t->record);
    t->phase = TEXT;
    take_text(t, mr_buffer_text(&t->calls.raw));
}

static void flush_text(mr_turn *t) {
    mr_stops_release(&t->stops, &t->events);
    mr_text_events_flush(&t->events);
}

static void end(mr_turn *t, mr_ending ending) {
    if (t->phase == CALL && !mr_call_parser_cut(&t->calls) && !t->tools.call)
        call_to_text(t);
    if (t->outcome.ending != MR_ENDING_STOP_STRING)
        t->outcome.ending = ending;
    flush_text(t);
    /* Newlines are markup only before the model's own ending. */
    if (t->outcome.ending != MR_ENDING_DONE && t->phase != THINKING && !t->calls.begun)
        mr_text_events_keep_newlines(&t->events);
    mr_text_events_send(&t->events);
    t->phase = ENDED;
    t->forced_count = 0;
}

static bool lacks_ram(const mr_turn *t) {
    return mr_call_parser_failed(&t->calls) || (t->matcher && mr_matcher_failed(t->matcher));
}

static void fail(mr_turn *t) {
    if (lacks_ram(t))
        (void)mr_fail_memory(&t->outcome.error, "an answer");
    else
        mr_error_set(&t->outcome.error, MORAINE_ERROR_UNSUPPORTED,
                     "the answer could not be kept within its schema: simplify the schema");
    end(t, MR_ENDING_FAILED);
}

static void track_reasoning_call(mr_turn *t, moraine_token token) {
    moraine_tokens *calls = &t->reasoning_calls;
    const moraine_token between[] = {t->call_end, t->newline};
    if (token == t->call_start && t->may_call && !t->tools.call && !mr_code_spans_in_code(t->code_spans)) {
        if (calls->count < 2 || memcmp(calls->ids + calls->count - 2, between, sizeof between) != 0)
            calls->count = 0;
    } else if (!calls->count) {
        return;
    }
    if (moraine_tokens_append(calls, &token, 1, NULL) != MORAINE_OK)
        calls->count = 0;
}

static bool is_looping(mr_turn *t, moraine_token token) {
    const mr_loop_place place = t->phase == THINKING                   ? MR_LOOP_IN_REASONING
                                : t->phase == CALL || t->phase == JSON ? MR_LOOP_IN_CODE
                                                                       : MR_LOOP_IN_TEXT;
    return !t->ignore_stop && mr_loop_guard_take(&t->loop_guard, token, place);
}

static void think(mr_turn *t, moraine_token token, mr_text bytes) {
    t->outcome.reasoning_tokens++;
    if (token == t->think_end && (t->closing || !mr_code_spans_opens_span(t->code_spans))) {
        mr_text_events_end_reasoning(&t->events);
        start_text(t);
        mr_loop_guard_restart(&t->loop_guard);
        t->must_answer = t->closing;
        if (t->structured || t->closing)
            force_blank_line(t);
        return;
    }
    take_as_text(t, token);
    track_reasoning_call(t, token);
    mr_text_events_add(&t->events, bytes);
    for (size_t i = 0; i < bytes.length; i++)
        mr_code_spans_take(&t->code_spans, bytes.data[i]);
    if (!t->closing && (t->outcome.reasoning_tokens == t->budget || is_looping(t, token))) {
        t->closing = true;
        force(t, t->think_end);
        if (!bytes.length || bytes.data[bytes.length - 1] != '\n')
            force(t, t->newline);
    }
}

static void open_call(mr_turn *t) {
    flush_text(t);
    t->phase = CALL;
    t->code_spans = (mr_code_spans){0};
    mr_call_parser_open(&t->calls);
    if (t->tools.call)
        mr_matcher_start(t->matcher, t->tools.call, 0);
}

/* Returns whether the token was the call's end, and so is no text. */
static bool at_boundary(mr_turn *t, mr_boundary boundary) {
    mr_call_state state = mr_call_parser_boundary(&t->calls, boundary);
    const bool as_text = state == MR_CALL_MALFORMED || (state == MR_CALL_INVALID && !t->structured);
    if (as_text)
        call_to_text(t);
    else if (state != MR_CALL_INCOMPLETE)
        t->phase = t->structured || t->single_call ? AFTER_CALL : TEXT;
    return !as_text && state != MR_CALL_INCOMPLETE;
}

static void take_call_bytes(mr_turn *t, mr_text bytes) {
    for (; bytes.length && t->phase == CALL; bytes = mr_text_skip(bytes, 1))
        if (mr_call_parser_take(&t->calls, bytes.data[0]) == MR_CALL_MALFORMED)
            call_to_text(t);
    if (t->phase == CALL)
        mr_call_parser_send(&t->calls);
    take_text(t, bytes);
}

static bool opens_call(const mr_turn *t, moraine_token token) {
    return token == t->call_start && t->may_call && t->outcome.ending == MR_ENDING_CUT &&
           (t->phase == STRUCTURED_START || (t->phase == TEXT && !mr_code_spans_in_code(t->code_spans)) ||
            (t->phase == AFTER_CALL && !t->single_call));
}

/* False if the token breaks a grammar. */
static bool answer(mr_turn *t, moraine_token token, mr_text bytes) {
    t->must_answer = false;
    if (t->phase == CALL && t->tools.call &&
        !(token == t->call_end ? mr_matcher_complete(t->matcher) : mr_matcher_accept(t->matcher, bytes)))
        return false;
    if (t->phase == CALL && token == t->call_end && at_boundary(t, MR_AT_CALL_END))
        return true;
    if (t->phase == CALL && token == t->call_start)
        at_boundary(t, MR_AT_CALL_START);
    if (opens_call(t, token)) {
        open_call(t);
        return true;
    }
    if (t->phase == STRUCTURED_START || t->phase == JSON) {
        if (!t->json || !mr_matcher_accept(t->matcher, bytes))
            return false;
        t->phase = JSON;
    }
    if (t->phase == AFTER_CALL && !t->single_call)
        force(t, t->call_start);
    take_as_text(t, token);
    take_call_bytes(t, bytes);
    return true;
}

/* A model that ends its turn on a call has meant it, even if it forgot to close its thinking. */
static bool reasoning_ends_in_call(const mr_turn *t) {
    const moraine_tokens *calls = &t->reasoning_calls;
    return calls->count && calls->ids[calls->count - 1] == t->call_end;
}

static void recover_reasoning_calls(mr_turn *t) {
    const moraine_tokens *calls = &t->reasoning_calls;
    mr_text_events_end_reasoning(&t->events);
    start_text(t);
    for (size_t i = 0; i < calls->count; i++)
        answer(t, calls->ids[i], mr_token_text(t->vocab->model, calls->ids[i]));
}

static void take_stop_token(mr_turn *t, moraine_token token) {
    if (t->phase == STRUCTURED_START || (t->phase == CALL && t->tools.call) ||
        (t->phase == JSON && !mr_matcher_complete(t->matcher))) {
        fail(t);
        return;
    }
    if (t->phase == THINKING)
        recover_reasoning_calls(t);
    if (t->phase == CALL)
        at_boundary(t, MR_AT_TURN_END);
    bool well_formed = token == t->turn_end;
    end(t, MR_ENDING_DONE);
    if (well_formed && t->outcome.ending == MR_ENDING_DONE)
        mr_reply_record_keep(&t->record);
}

moraine_token mr_turn_revise(mr_turn *turn, moraine_token token) {
    mr_turn *t = turn;
    if (t->phase != THINKING || (token != t->turn_end && token != t->text_end) || t->ignore_stop ||
        reasoning_ends_in_call(t))
        return token;
    t->closing = true;
    return t->think_end;
}

bool mr_turn_push(mr_turn *turn, moraine_token token) {
    mr_turn *t = turn;
    if (t->phase == ENDED)
        return false;
    if (lacks_ram(t)) { /* the token was drawn from too few */
        fail(t);
        return false;
    }
    token = mr_turn_revise(t, token);
    bool forced = t->forced_count && t->forced[t->forced_count - 1] == token;
    t->forced_count = forced ? t->forced_count - 1 : 0;
    mr_reply_record_token(&t->record, token);
    if (token == t->turn_end || token == t->text_end) {
        if (!t->ignore_stop)
            take_stop_token(t, token);
        else
            mr_reply_record_drop(&t->record);
        return t->outcome.ending == MR_ENDING_CUT || t->outcome.ending == MR_ENDING_DONE;
    }
    mr_text bytes = mr_token_text(t->vocab->model, token);
    const bool thinking = t->phase == THINKING;
    bool valid = true;
    if (thinking)
        think(t, token, bytes);
    else if (!forced || token == t->call_start) /* the other forced tokens are newlines */
        valid = answer(t, token, bytes);
    mr_text_events_send(&t->events);
    if (!valid || lacks_ram(t))
        fail(t);
    else if (t->outcome.ending == MR_ENDING_STOP_STRING)
        end(t, MR_ENDING_STOP_STRING);
    else if (!thinking && is_looping(t, token))
        end(t, MR_ENDING_REPETITION);
    return t->phase != ENDED;
}

void mr_turn_finish(mr_turn *turn) {
    if (turn->phase != ENDED)
        end(turn, MR_ENDING_CUT);
    mr_reply_record_drop(&turn->record);
}
