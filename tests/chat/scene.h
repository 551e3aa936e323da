/* A conversation with pico's vocabulary, and a turn that answers it with given tokens. */
#ifndef MR_TESTS_CHAT_SCENE_H
#define MR_TESTS_CHAT_SCENE_H

#include "chat/turn.h"
#include "support/testing.h"
#include "json/json.h"

extern moraine_model *pico;
extern mr_vocab_trie *vocab;

/* What a document cannot say: the fields for the token memo, and the id of the answers in its history. */
extern mr_chat scene_client;
extern uint64_t scene_history_id;

/* For cmocka: these open and close the two. */
int scene_set_up(void **state);
int scene_tear_down(void **state);

/* Parses JSON in which ' stands for ". */
json_object *loose_json(const char *text);
/* `root` is what mr_document_read takes. */
mr_prompt prompt_of(json_object *root, mr_token_memo *memo, bool keep_tools);

typedef struct scene {
    mr_turn *turn;
    mr_prompt prompt;
    /* The events, with each change of kind marked: [R]reasoning [T]text [C]name [A]arguments [END] [CUT]. A
     * zero byte follows. */
    mr_buffer log;
    mr_chat_event_kind last;
    uint32_t calls;
    bool in_call;
} scene;

/* `root` is NULL for a raw completion. The handler checks the order of the events and their UTF-8. */
moraine_status scene_open(scene *s, json_object *root, mr_rules rules, mr_token_memo *memo,
                          moraine_error *error);
void scene_close(scene *s);
const char *scene_log(scene *s);

/* Added tokens are recognised unless a ~ precedes them. The text between them is cut as the tokenizer does
 * for `seed` 0, into bytes for 1, and at random for the others. */
moraine_tokens tokens_of(const char *text, uint64_t seed);
bool mask_has(const uint64_t *mask, moraine_token token);

#endif
