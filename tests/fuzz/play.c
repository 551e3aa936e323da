/* Playing a script of tokens through a turn, and checking its events. */
#include "play.h"

#include "base/hash.h"
#include "chat/markers.h"
#include "grammar/grammar.h"
#include "grammar/trie.h"
#include "json/json.h"

static const char *const markers[] = {"",          MR_THINK_END, MR_CALL_START,  MR_CALL_END,
                                      MR_TURN_END, MR_TEXT_END,  MR_THINK_START, MR_TURN_START};

/* Pico's tokens as scripts spell them, in chains by their first byte. */
static struct {
    mr_text spellings[4096];
    moraine_token first[256], next[4096];
    uint32_t count;
    mr_vocab_trie *vocab;
} words;

const mr_vocab_trie *pico_vocab(void) {
    if (words.vocab)
        return words.vocab;
    require_ok(mr_vocab_trie_new(pico(), &words.vocab, &error));
    words.count = words.vocab->vocabulary;
    require(words.count <= MR_COUNT(words.next));
    memset(words.first, -1, sizeof words.first);
    for (moraine_token token = 0; token < (moraine_token)words.count; token++) {
        mr_text text = mr_token_text(pico(), token);
        size_t marker = MR_COUNT(markers) - 1;
        while (marker && !mr_text_is(text, markers[marker]))
            marker--;
        if (marker)
            text = (mr_text){&"\0\1\2\3\4\5\6\7"[marker], 1};
        else if (!text.length || mr_token_is_added(pico(), token) || (text.data[0] > 0 && text.data[0] < 8))
            continue;
        words.spellings[token] = text;
        words.next[token] = words.first[(uint8_t)text.data[0]];
        words.first[(uint8_t)text.data[0]] = token;
    }
    return words.vocab;
}

bool spell_token(moraine_token token, mr_buffer *script) {
    mr_buffer_append(script, words.spellings[token]);
    return words.spellings[token].length;
}

/* ---- Speaking ---- */

static bool allows(const uint64_t *mask, moraine_token token) {
    return !mask || mask[token / 64] >> token % 64 & 1;
}

/* A token that `text` starts with: the shortest, or with `random` any. */
static moraine_token token_for(mr_text text, const uint64_t *mask, uint64_t random) {
    moraine_token found = -1;
    uint64_t seen = 0;
    for (moraine_token token = words.first[(uint8_t)text.data[0]]; token >= 0; token = words.next[token]) {
        if (!allows(mask, token) || !mr_text_starts(text, words.spellings[token]))
            continue;
        if (!seen++ || (random ? mr_random_at(random, seen) % seen == 0
                               : words.spellings[token].length < words.spellings[found].length))
            found = token;
    }
    return found;
}

static moraine_token any_token(const uint64_t *mask, uint64_t random) {
    uint32_t count = 0;
    for (uint32_t word = 0; mask && word < words.vocab->words; word++)
        count += (uint32_t)__builtin_popcountll(mask[word]);
    if (!mask)
        return (moraine_token)(random % words.count);
    require(count);
    uint32_t skip = (uint32_t)(random % count), word = 0;
    while (skip >= (uint32_t)__builtin_popcountll(mask[word]))
        skip -= (uint32_t)__builtin_popcountll(mask[word++]);
    uint64_t bits = mask[word];
    while (skip--)
        bits &= bits - 1;
    const uint32_t token = 64 * word + (uint32_t)__builtin_ctzll(bits);
    require(token < words.count);
    return (moraine_token)token;
}

static moraine_token improvise(player *p, const uint64_t *mask, uint64_t random) {
    static const char *const endings[] = {
        "\4", "\3", "\1", "}", "]", "\"", ",", "\n</parameter>\n", "</function>\n", "/function>\n"};
    for (size_t i = 0; i <= MR_COUNT(endings); i++) {
        const moraine_token token =
            p->phrase && *p->phrase ? token_for((mr_text){p->phrase++, 1}, mask, 0) : -1;
        if (token >= 0)
            return token;
        p->phrase = random % 4 && i < MR_COUNT(endings) ? endings[i] : NULL;
    }
    return any_token(mask, random / 4);
}

moraine_token next_token(player *p, const uint64_t *mask) {
    const uint64_t random = mr_random_at(p->cuts, p->said++);
    if (!p->script.length)
        return p->ad_lib && p->ad_lib-- ? improvise(p, mask, random) : -1;
    const moraine_token token = token_for(p->script, mask, p->cuts ? random : 0);
    if (token < 0) {
        p->strayed = true;
        return any_token(mask, mr_random_at(take_byte(&p->script), 0));
    }
    p->script = mr_text_skip(p->script, words.spellings[token].length);
    return token;
}

/* ---- Listening ---- */

void listen_to(void *user, const mr_chat_event *event) {
    listener *l = user;
    const mr_chat_event_kind kind = event->kind;
    const bool ends_call = kind == MR_EVENT_CALL_END || kind == MR_EVENT_CALL_CUT;
    require(ends_call == !event->text.length && is_utf8(event->text));
    require(l->in_call == (ends_call || kind == MR_EVENT_ARGUMENTS));
    require(kind != MR_EVENT_REASONING || l->last == MR_EVENT_REASONING);
    if (kind == MR_EVENT_CALL) {
        l->calls++;
        l->name.length = l->arguments.length = 0;
    }
    require(kind < MR_EVENT_CALL || event->call + 1 == l->calls);
    mr_buffer *const homes[] = {&l->reasoning, &l->text, &l->name, &l->arguments};
    if (!ends_call)
        mr_buffer_append(homes[kind], event->text);
    if (kind != MR_EVENT_ARGUMENTS) {
        put_number(&l->log, 0xf8 + kind, kind != l->last);
        mr_buffer_append(&l->log, kind == MR_EVENT_CALL_END ? mr_buffer_text(&l->arguments) : event->text);
    }
    if (kind == MR_EVENT_CALL_END) {
        require(mr_json_validate(mr_buffer_text(&l->arguments), MR_ANSWER_DEPTH + 1).type == MR_JSON_OBJECT);
        l->complete_calls++;
    }
    l->last = kind;
    l->in_call = kind == MR_EVENT_CALL || kind == MR_EVENT_ARGUMENTS;
}

void listener_free(listener *l) {
    mr_buffer *const all[] = {&l->log, &l->reasoning, &l->text, &l->name, &l->arguments};
    for (size_t i = 0; i < MR_COUNT(all); i++)
        mr_buffer_free(all[i]);
}

void check_prompt(const moraine_token *tokens, size_t count, size_t pictures) {
    const moraine_token start = moraine_token_find(pico(), MR_TURN_START),
                        end = moraine_token_find(pico(), MR_TURN_END),
                        picture = moraine_token_find(pico(), "<|vision_start|>"),
                        text_end = moraine_token_find(pico(), MR_TEXT_END);
    const moraine_token result = moraine_token_find(pico(), MR_RESULT_START);
    bool in_turn = false;
    size_t turns = 0;
    for (size_t i = 0; i < count; i++) {
        require(mr_token_text(pico(), tokens[i]).length && tokens[i] != text_end);
        require(tokens[i] != (in_turn ? start : end));
        in_turn ^= tokens[i] == start || tokens[i] == end;
        turns += tokens[i] == start;
        in_turn |=
            tokens[i] == result && turns <= 1; /* the template opens none for a first message of a tool */
        pictures -= tokens[i] == picture;
    }
    require(in_turn && !pictures);
}
