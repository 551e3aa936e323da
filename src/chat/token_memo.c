/* The token memo's hash table with LRU eviction, and its keys. */
#include "chat/token_memo.h"

#include "base/hash.h"
#include "base/sha256.h"
#include "chat/history.h"
#include "json/json.h"

#include <json-c/json.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- The store ---- */

/* Keys are kept whole, so that no collision can bring one client's answer into another's prompt. */
typedef struct entry {
    struct entry *older, *newer, *next_in_bucket;
    size_t key_bytes, value_bytes;
    uint32_t bucket;
    char bytes[]; /* the key, then the value */
} entry;

enum { BUCKETS = 1 << 14 };

struct mr_token_memo {
    pthread_mutex_t lock;
    size_t bytes, max_bytes;
    entry *oldest, *newest;
    entry *buckets[BUCKETS];
};

static mr_text key_of(const entry *e) {
    return (mr_text){e->bytes, e->key_bytes};
}

static uint32_t bucket_of(mr_text key) {
    return mr_hash_bytes(key.data, key.length) % BUCKETS;
}

static size_t size_of(const entry *e) {
    return sizeof *e + e->key_bytes + e->value_bytes;
}

/* Removes the entry with this key and returns it, or NULL. */
static entry *take_out(mr_token_memo *r, uint32_t bucket, mr_text key) {
    entry **link = &r->buckets[bucket];
    while (*link && !mr_text_equal(key_of(*link), key))
        link = &(*link)->next_in_bucket;
    entry *e = *link;
    if (!e)
        return NULL;
    *link = e->next_in_bucket;
    *(e->older ? &e->older->newer : &r->oldest) = e->newer;
    *(e->newer ? &e->newer->older : &r->newest) = e->older;
    r->bytes -= size_of(e);
    return e;
}

static void put_in(mr_token_memo *r, entry *e) {
    e->next_in_bucket = r->buckets[e->bucket];
    e->older = r->newest;
    e->newer = NULL;
    *(r->newest ? &r->newest->newer : &r->oldest) = e;
    r->newest = r->buckets[e->bucket] = e;
    r->bytes += size_of(e);
}

static void shrink(mr_token_memo *r, size_t bytes) {
    while (r->bytes > bytes) {
        entry *oldest = take_out(r, r->oldest->bucket, key_of(r->oldest));
        free(oldest);
    }
}

/* `value` is not empty. */
static void store(mr_token_memo *r, const mr_buffer *key, mr_text value) {
    size_t size = sizeof(entry) + key->length + value.length;
    entry *e = key->failed || size > r->max_bytes / 4 ? NULL : malloc(size);
    if (!e)
        return;
    *e = (entry){
        .key_bytes = key->length, .value_bytes = value.length, .bucket = bucket_of(mr_buffer_text(key))};
    memcpy(e->bytes, mr_buffer_text(key).data, key->length);
    memcpy(e->bytes + key->length, value.data, value.length);
    pthread_mutex_lock(&r->lock);
    free(take_out(r, e->bucket, key_of(e)));
    shrink(r, r->max_bytes - size);
    put_in(r, e);
    pthread_mutex_unlock(&r->lock);
}

/* Replaces the contents of `value`, if the key is known. */
static bool fetch(mr_token_memo *r, const mr_buffer *key, mr_buffer *value) {
    if (key->failed)
        return false;
    uint32_t bucket = bucket_of(mr_buffer_text(key));
    mr_buffer copy = {0};
    pthread_mutex_lock(&r->lock);
    entry *e = take_out(r, bucket, mr_buffer_text(key));
    if (e) {
        put_in(r, e);
        mr_buffer_append(&copy, (mr_text){e->bytes + e->key_bytes, e->value_bytes});
    }
    pthread_mutex_unlock(&r->lock);
    if (!copy.length)
        return false;
    mr_buffer_free(value);
    *value = copy;
    return true;
}

moraine_status mr_token_memo_new(size_t max_bytes, mr_token_memo **memo, moraine_error *error) {
    *memo = calloc(1, sizeof **memo);
    if (!*memo)
        return mr_fail_memory(error, "recent answers");
    (*memo)->max_bytes = max_bytes;
    pthread_mutex_init(&(*memo)->lock, NULL);
    return MORAINE_OK;
}

void mr_token_memo_free(mr_token_memo *memo) {
    if (!memo)
        return;
    shrink(memo, 0);
    pthread_mutex_destroy(&memo->lock);
    free(memo);
}

/* ---- Keys ---- */

static void add_number(mr_buffer *key, uint64_t number) {
    mr_buffer_append(key, (mr_text){(const char *)&number, sizeof number});
}

static void add_text(mr_buffer *key, mr_text text) {
    add_number(key, text.length);
    mr_buffer_append(key, text);
}

static void add_value(mr_buffer *key, json_object *value);

static void add_object(mr_buffer *key, json_object *object) {
    size_t count = 0;
    mr_text *names = calloc((size_t)json_object_object_length(object) + 1, sizeof *names);
    if (!names) {
        key->failed = true;
        return;
    }
    json_object_object_foreach(object, name, unused) {
        (void)unused;
        names[count++] = mr_text_of(name);
    }
    qsort(names, count, sizeof *names, mr_text_compare);
    mr_buffer_add(key, "{");
    add_number(key, count);
    for (size_t i = 0; i < count; i++) {
        add_text(key, names[i]);
        add_value(key, json_object_object_get(object, names[i].data));
    }
    free(names);
}

/* The same for any order of members, and for 2 and 2.0, which JavaScript cannot tell apart. */
static void add_value(mr_buffer *key, json_object *value) {
    double number = json_object_is_type(value, json_type_double) ? json_object_get_double(value) : NAN;
    if (json_object_is_type(value, json_type_object)) {
        add_object(key, value);
    } else if (json_object_is_type(value, json_type_array)) {
        mr_buffer_add(key, "[");
        for (size_t i = 0; i < mr_json_count(value); i++)
            add_value(key, json_object_array_get_idx(value, i));
    } else if (number == floor(number) && fabs(number) < 0x1p53) {
        char digits[24];
        snprintf(digits, sizeof digits, "%lld", (long long)number);
        mr_buffer_add(key, digits);
    } else {
        mr_json_write(key, value);
    }
    mr_buffer_add(key, ";");
}

static mr_buffer open_key(const char *kind, uint64_t scope) {
    mr_buffer key = {0};
    mr_buffer_add(&key, kind);
    add_number(&key, scope);
    return key;
}

/* For what can be found by its id alone. */
static mr_buffer id_key(const char *kind, uint64_t scope, uint64_t id) {
    mr_buffer key = open_key(kind, scope);
    add_number(&key, id);
    return key;
}

/* 0 on failure. */
static uint64_t digest_of(const mr_buffer *bytes) {
    uint64_t digest[MR_SHA256_BYTES / sizeof(uint64_t)];
    return !bytes->failed && mr_sha256_of(bytes->data, bytes->length, (uint8_t *)digest) ? digest[0] : 0;
}

/* Adds the answer's text and calls to `key`. */
static mr_buffer with_answer(mr_buffer key, const mr_message *answer) {
    add_text(&key, mr_trim(answer->content));
    for (size_t i = 0; i < answer->call_count; i++) {
        json_object *arguments;
        key.failed |= mr_call_arguments(&answer->calls[i], &arguments, NULL) != MORAINE_OK;
        add_text(&key, answer->calls[i].name);
        add_value(&key, arguments && json_object_object_length(arguments) ? arguments : NULL);
        json_object_put(arguments);
    }
    return key;
}

static mr_buffer answer_key(uint64_t context, const mr_message *answer) {
    mr_buffer key = id_key("A", context, answer->call_count ? answer->answer_id : 0);
    add_text(&key, mr_trim(answer->reasoning));
    return with_answer(key, answer);
}

/* The same for any order of the `count` lines. */
static mr_buffer order_key(uint64_t scope, mr_text lines, size_t count) {
    mr_text *sorted = calloc(count, sizeof *sorted);
    if (!sorted)
        return (mr_buffer){.failed = true};
    for (size_t i = 0; i < count; i++) {
        const char *end = memchr(lines.data, '\n', lines.length);
        sorted[i] = (mr_text){lines.data, (size_t)(end + 1 - lines.data)};
        lines = mr_text_skip(lines, sorted[i].length);
    }
    qsort(sorted, count, sizeof *sorted, mr_text_compare);
    mr_buffer key = open_key("O", scope);
    for (size_t i = 0; i < count; i++)
        mr_buffer_append(&key, sorted[i]);
    free(sorted);
    return key;
}

/* Of the session's name and what precedes its first answer; 0 without a name. */
static uint64_t session_digest(uint64_t scope, const mr_chat *chat) {
    if (!chat->session.length)
        return 0;
    mr_buffer key = open_key("S", scope);
    add_text(&key, chat->session);
    for (size_t i = 0; i < chat->message_count && chat->messages[i].role != MR_ROLE_ASSISTANT; i++)
        add_text(&key, mr_message_content(&chat->messages[i]));
    const uint64_t digest = digest_of(&key);
    mr_buffer_free(&key);
    return digest;
}

/* ---- Answers ---- */

bool mr_token_memo_scope(const mr_chat *chat, uint64_t *scope) {
    const mr_text salt = chat->cache_salt;
    *scope = salt.length ? digest_of(&(mr_buffer){.data = (char *)salt.data, .length = salt.length}) : 0;
    return !chat->no_cache && (*scope || !salt.length);
}

uint64_t mr_token_memo_hash(uint64_t hash, const moraine_token *ids, size_t count) {
    for (size_t i = 0; i < count; i++)
        hash = mr_random_at(hash, (uint32_t)ids[i]);
    return hash;
}

/* Stands for the tokens of an answer that was sampled in two ways, perhaps for two clients. Neither may get
 * the other's, so it is rendered as it is sent. */
static const mr_text ambiguous = {"?", 1};

void mr_token_memo_store_reply(mr_token_memo *memo, uint64_t context, const mr_message *answer,
                               const moraine_tokens *tokens) {
    mr_buffer key = answer_key(context, answer), earlier = {0};
    const mr_text sampled = {(const char *)tokens->ids, tokens->count * sizeof *tokens->ids};
    const bool differs = fetch(memo, &key, &earlier) && !mr_text_equal(mr_buffer_text(&earlier), sampled);
    store(memo, &key, differs ? ambiguous : sampled);
    mr_buffer_free(&key);
    mr_buffer_free(&earlier);
}

bool mr_token_memo_find_reply(mr_token_memo *memo, uint64_t context, const mr_message *answer,
                              moraine_tokens *tokens) {
    mr_buffer key = answer_key(context, answer), value = {0};
    bool known = fetch(memo, &key, &value) && !mr_text_equal(mr_buffer_text(&value), ambiguous) &&
                 moraine_tokens_append(tokens, (const moraine_token *)value.data,
                                       value.length / sizeof *tokens->ids, NULL) == MORAINE_OK;
    mr_buffer_free(&key);
    mr_buffer_free(&value);
    return known;
}

/* ---- Tools ----
 *
 * A list is kept once, under its digest, and each answer to it leads to that. The functions free `key`. */

static void link_tools(mr_token_memo *memo, mr_buffer key, uint64_t tools) {
    store(memo, &key, (mr_text){(const char *)&tools, sizeof tools});
    mr_buffer_free(&key);
}

static bool follow_link(mr_token_memo *memo, mr_buffer key, mr_buffer *lines) {
    mr_buffer link = {0};
    uint64_t tools = 0;
    if (fetch(memo, &key, &link))
        memcpy(&tools, link.data, sizeof tools);
    mr_buffer list = open_key("T", tools);
    const bool found = tools && fetch(memo, &list, lines);
    mr_buffer_free(&list);
    mr_buffer_free(&link);
    mr_buffer_free(&key);
    return found;
}

/* Those of the latest answer in the history that is known to be this client's. */
static void restore_tools(mr_token_memo *memo, uint64_t scope, const mr_chat *chat, mr_buffer *lines) {
    const uint64_t session = session_digest(scope, chat);
    for (size_t i = chat->message_count; i-- > 0;) {
        const mr_message *answer = &chat->messages[i];
        if (answer->role == MR_ROLE_ASSISTANT &&
            ((answer->answer_id && follow_link(memo, id_key("I", scope, answer->answer_id), lines)) ||
             (session && follow_link(memo, with_answer(open_key("S", session), answer), lines))))
            return;
    }
}

mr_tools_origin mr_token_memo_tools(mr_token_memo *memo, uint64_t scope, const mr_chat *chat,
                                    mr_buffer *lines) {
    const size_t count = mr_json_count(chat->tools) - chat->deferred_tools;
    if (!count) {
        if (chat->keep_tools)
            restore_tools(memo, scope, chat, lines);
        return (mr_tools_origin){0};
    }
    if (count > 1) {
        mr_buffer key = order_key(scope, mr_buffer_text(lines), count);
        if (!fetch(memo, &key, lines))
            store(memo, &key, mr_buffer_text(lines));
        mr_buffer_free(&key);
    }
    const uint64_t tools = digest_of(lines);
    if (!tools)
        return (mr_tools_origin){0};
    mr_buffer list = open_key("T", tools);
    store(memo, &list, mr_buffer_text(lines));
    mr_buffer_free(&list);
    if (chat->answer_id)
        link_tools(memo, id_key("I", scope, chat->answer_id), tools);
    return (mr_tools_origin){tools, session_digest(scope, chat)};
}

void mr_token_memo_store_tools(mr_token_memo *memo, mr_tools_origin origin, const mr_message *answer) {
    if (origin.session)
        link_tools(memo, with_answer(open_key("S", origin.session), answer), origin.tools);
}
