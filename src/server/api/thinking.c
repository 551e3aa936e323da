/* The fields of a request that control reasoning: whether the model thinks, its effort and its token budget,
 * in the words of all APIs. Any one that switches thinking off prevails. */
#include "chat/document.h"
#include "server/api/query.h"

enum {
    MEDIUM_BUDGET = 2048, /* Anthropic's smaller budgets are the low level */
    XHIGH_BUDGET = 8192,
};

typedef struct switches {
    bool on, off;
} switches;

static void set(switches *s, bool on) {
    *(on ? &s->on : &s->off) = true;
}

static void read_flag(switches *s, const mr_field *object, const char *key) {
    bool on;
    if (mr_get_flag(object, key, &on))
        set(s, on);
}

bool mr_read_effort(mr_query *query, const mr_field *field) {
    const mr_text name = mr_json_text(field->value);
    if (!field->value || mr_text_is(name, "none") || mr_text_is(name, "off") || mr_text_is(name, "minimal"))
        return false;
    if (mr_text_is(name, "max"))
        query->effort = MR_EFFORT_XHIGH;
    else if (!mr_effort_parse(name, &query->effort))
        mr_field_refuse(field, "must be none, off, minimal, low, medium, high, xhigh or max");
    return true;
}

static void read_effort(mr_query *query, switches *s, const mr_field *object, const char *key) {
    const mr_field field = mr_field_member(object, key);
    if (field.value)
        set(s, mr_read_effort(query, &field));
}

static void read_anthropic(mr_query *query, mr_field_site site, switches *s) {
    const mr_field *body = &query->body;
    const mr_field thinking = mr_field_member(body, "thinking"),
                   config = mr_field_member(body, "output_config");
    if (mr_field_is(&thinking, json_type_boolean)) {
        read_flag(s, body, "thinking");
    } else if (thinking.value) {
        const mr_field type = mr_field_member(&thinking, "type");
        const mr_text kind = mr_field_text(&type);
        set(s, !mr_text_is(kind, "disabled"));
        if (!mr_text_is(kind, "disabled") && !mr_text_is(kind, "enabled") && !mr_text_is(kind, "adaptive"))
            mr_field_refuse(&type, "must be enabled, adaptive or disabled");
        int64_t budget = 0;
        if (mr_get_integer(&thinking, "budget_tokens", 0, INT32_MAX, &budget) && budget) {
            query->rules.reasoning_budget = (uint32_t)budget;
            query->effort = budget < MEDIUM_BUDGET  ? MR_EFFORT_LOW
                            : budget < XHIGH_BUDGET ? MR_EFFORT_MEDIUM
                                                    : MR_EFFORT_XHIGH;
        }
        query->hide_reasoning = mr_text_is(mr_get_text(&thinking, "display"), "omitted");
    }
    /* In Messages, the effort is that of the whole answer: clients send it with thinking switched off. */
    switches effort = {0};
    read_effort(query, &effort, &config, "effort");
    s->on |= effort.on && site != MR_IN_MESSAGES;
    s->off |= effort.off;
}

static void read_budgets(mr_query *query, switches *s) {
    const mr_field *body = &query->body;
    int64_t budget;
    if (mr_get_integer(body, "thinking_token_budget", -1, INT32_MAX,
                       &budget)) { /* vLLM's: 0 is no thinking */
        s->off |= budget == 0;
        query->rules.reasoning_budget = budget > 0 ? (uint32_t)budget : UINT32_MAX;
    }
    if (mr_get_integer(body, "reasoning_budget_tokens", -1, INT32_MAX, &budget) ||
        mr_get_integer(body, "thinking_budget_tokens", -1, INT32_MAX, &budget))
        query->rules.reasoning_budget = budget > 0 ? (uint32_t)budget : UINT32_MAX;
}

/* Of Anthropic's edits, only those that say which thinking stays in the history. */
static void read_edits(const mr_field *body, switches *preserve) {
    const mr_field management = mr_field_member(body, "context_management");
    const mr_field edits =
        mr_field_is(&management, json_type_array) ? management : mr_field_member(&management, "edits");
    for (size_t i = 0; i < mr_field_count(&edits); i++) {
        const mr_field edit = mr_field_item(&edits, i), keep = mr_field_member(&edit, "keep");
        if (!mr_text_starts(mr_need_text(&edit, "type"), mr_text_of("clear_thinking")))
            mr_field_refuse(&edit, "is not supported: shorten the conversation yourself");
        if (mr_text_is(mr_json_text(keep.value), "all") || mr_text_is(mr_get_text(&keep, "type"), "all"))
            continue;
        int64_t turns = 1;
        if (mr_get_integer(&keep, "value", 1, INT32_MAX, &turns) && turns > 1)
            mr_field_refuse(&keep, "is not supported: keep all thinking, or that of one turn");
        preserve->off = true;
    }
}

static void read_history(mr_query *query, const mr_field *reasoning, const mr_field *template) {
    switches preserve = {0};
    read_flag(&preserve, &query->body, "preserve_thinking");
    read_flag(&preserve, template, "preserve_thinking");
    read_edits(&query->body, &preserve);
    const mr_text context = mr_get_text(reasoning, "context");
    preserve.on |= mr_text_is(context, "all_turns");
    preserve.off |= mr_text_is(context, "current_turn");
    if (!preserve.on && !preserve.off)
        preserve =
            (switches){.on = query->defaults->keep_reasoning, .off = query->defaults->forget_reasoning};
    query->chat.forget_reasoning = preserve.off;
    query->chat.keep_reasoning = preserve.on && !preserve.off;
}

void mr_read_thinking(mr_query *query, mr_field_site site) {
    const mr_field *body = &query->body;
    const mr_field reasoning = mr_field_member(body, "reasoning"), think = mr_field_member(body, "think"),
                   template = mr_field_member(body, "chat_template_kwargs");
    switches s = {0};
    read_anthropic(query, site, &s);
    read_flag(&s, &reasoning, "enabled");
    read_flag(&s, body, "enable_thinking");
    read_flag(&s, &template, "enable_thinking");
    if (mr_field_is(&think, json_type_boolean))
        read_flag(&s, body, "think");
    else
        read_effort(query, &s, body, "think");
    read_effort(query, &s, &reasoning, "effort");
    read_effort(query, &s, body, "reasoning_effort");
    read_effort(query, &s, &template, "reasoning_effort");
    read_budgets(query, &s);
    query->thinking = !s.off && (s.on || (query->thinking && site != MR_IN_MESSAGES));
    read_history(query, &reasoning, &template);

    bool shown = true;
    mr_get_flag(body, "include_reasoning", &shown);
    query->hide_reasoning |= !shown;
}
