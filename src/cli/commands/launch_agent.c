/* Fills in an entry of the table of agents, and prints or applies it. */
#include "cli/commands/launch_agent.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "base/os_program.h"
#include "base/os_write.h"
#include "cli/io/console.h"
#include "cli/options/paths.h"
#include "server/web_page.h"

#include <json-c/json.h>
#include <stdlib.h>

enum { MAX_OUTPUT_TOKENS = 32000, JSON_STYLE = JSON_C_TO_STRING_NOSLASHESCAPE };

static json_object *member(json_object *object, const char *name) {
    return json_object_object_get(object, name);
}

/* A string's own text, or any other value as JSON. */
static const char *text_of(json_object *value) {
    return json_object_is_type(value, json_type_string) ? json_object_get_string(value)
                                                        : json_object_to_json_string_ext(value, JSON_STYLE);
}

moraine_status mr_agent_open(const char *name, mr_agent *agent, moraine_error *error) {
    *agent = (mr_agent){.name = name};
    mr_web_file file = {0};
    json_object *table;
    mr_web_file_find(mr_text_of("/agents.json"), &file);
    MR_TRY(mr_json_parse(file.body, "the table of agents", &table, error));
    char names[128] = "";
    json_object_object_foreach(table, each, entry) {
        snprintf(strchr(names, 0), sizeof names - strlen(names), "%s%s", *names ? ", " : "", each);
        if (name && !strcmp(name, each))
            agent->entry = json_object_get(entry);
    }
    json_object_put(table);
    if (!name)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "launch needs an agent, before any option: %s", names);
    if (!agent->entry)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "launch takes an agent first (%s), not '%s'", names,
                       name);
    agent->title = text_of(member(agent->entry, "title"));
    agent->install = text_of(member(agent->entry, "install"));
    agent->why = text_of(member(agent->entry, "why"));
    agent->min_context = (uint32_t)json_object_get_int(member(agent->entry, "min_context"));
    return MORAINE_OK;
}

void mr_agent_close(mr_agent *agent) {
    json_object_put(agent->entry);
}

/* ---- Filling in ---- */

static moraine_status parse_and_free(mr_buffer *json, json_object **tree, moraine_error *error) {
    const moraine_status status = json->failed
                                      ? mr_fail_memory(error, "the agent's settings")
                                      : mr_json_parse(mr_buffer_text(json), "the settings", tree, error);
    mr_buffer_free(json);
    return status;
}

/* A member whose value is `text` with its quotation marks, which is a string in TOML too. */
static void put_quoted(mr_buffer *out, const char *name, const char *text) {
    mr_buffer quoted = {0};
    MR_PUT(&quoted, "?", text);
    MR_PUT(out, ",?:?", name, mr_buffer_text(&quoted));
    out->failed |= quoted.failed;
    mr_buffer_free(&quoted);
}

static moraine_status make_values(const mr_agent *agent, const mr_agent_server *server, const char *folder,
                                  const char *file, json_object **values, moraine_error *error) {
    mr_buffer out = {0};
    const mr_text key = server->key.length ? server->key : mr_text_of("none");
    MR_PUT(&out, "{'url':?,'key':?,'model':?,'context':?,'output':?,'folder':?,'file':?", server->url, key,
           server->model, server->context, MR_MIN(server->context / 4, MAX_OUTPUT_TOKENS), folder, file);
    put_quoted(&out, "quoted_model", server->model);
    put_quoted(&out, "quoted_file", file);
    mr_put(&out, server->images ? ",'modalities':['text','image']" : ",'modalities':['text']");
    mr_put(&out, ",'instructions':'");
    json_object *lines = member(agent->entry, "instructions");
    for (size_t i = 0; i < mr_json_count(lines); i++) {
        mr_buffer_add(&out, i ? "\\n" : "");
        mr_json_escape(&out, mr_json_text(json_object_array_get_idx(lines, i)), true);
    }
    mr_put(&out, "'}");
    return parse_and_free(&out, values, error);
}

/* The value that the {{NAME}} at the start of `text` stands for, or NULL. */
static json_object *placeholder(const char *text, json_object *values, size_t *length) {
    const char *end = strncmp(text, "{{", 2) ? NULL : strstr(text, "}}");
    if (!end)
        return NULL;
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)(end - text - 2), text + 2);
    *length = (size_t)(end + 2 - text);
    return member(values, name);
}

static void fill_string(mr_buffer *out, const char *text, json_object *values) {
    size_t length;
    json_object *value = placeholder(text, values, &length);
    if (value && !text[length]) {
        mr_json_write(out, value);
        return;
    }
    mr_put(out, "'");
    for (; *text; text += length) {
        value = placeholder(text, values, &length);
        length = value ? length : 1 + strcspn(text + 1, "{");
        mr_json_escape(out, value ? mr_text_of(text_of(value)) : (mr_text){text, length}, true);
    }
    mr_put(out, "'");
}

/* Writes `tree` as JSON, with its placeholders replaced. */
static void fill(mr_buffer *out, json_object *tree, json_object *values) {
    if (json_object_is_type(tree, json_type_string)) {
        fill_string(out, json_object_get_string(tree), values);
    } else if (json_object_is_type(tree, json_type_array)) {
        mr_put(out, "[");
        for (size_t i = 0; i < mr_json_count(tree); i++) {
            mr_put(out, ",");
            fill(out, json_object_array_get_idx(tree, i), values);
        }
        mr_put(out, "]");
    } else if (json_object_is_type(tree, json_type_object)) {
        mr_put(out, "{");
        json_object_object_foreach(tree, name, value) {
            mr_put(out, ",");
            fill_string(out, name, values);
            mr_put(out, ":");
            fill(out, value, values);
        }
        mr_put(out, "}");
    } else {
        mr_json_write(out, tree);
    }
}

typedef struct setup {
    json_object *entry; /* filled in; owns `content` */
    mr_path folder, file;
    const char *content; /* NULL without a file */
} setup;

/* Release `made->entry` even after a failure. */
static moraine_status make_setup(const mr_agent *agent, const mr_agent_server *server, setup *made,
                                 moraine_error *error) {
    *made = (setup){0};
    json_object *file = member(agent->entry, "file"), *values;
    const char *state = mr_user_path(MR_USER_STATE);
    if (file && !state)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "there is no folder for %s's settings: set HOME or MORAINE_HOME", agent->title);
    if (file) { /* absolute, as the agent may change its folder */
        const mr_path here = mr_path_is_absolute(state) ? (mr_path){0} : mr_path_resolve(".");
        made->folder = mr_path_of("%s%s%s/launch/%s", here.text, *here.text ? "/" : "", state, agent->name);
        made->file = mr_path_of("%s/%s", made->folder.text, text_of(file));
    }
    MR_TRY(make_values(agent, server, made->folder.text, made->file.text, &values, error));
    mr_buffer json = {0};
    fill(&json, agent->entry, values);
    json_object_put(values);
    MR_TRY(parse_and_free(&json, &made->entry, error));
    if (file)
        made->content = json_object_to_json_string_ext(
            member(made->entry, "content"), JSON_STYLE | JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED);
    return file && !made->content ? mr_fail_memory(error, "the agent's settings") : MORAINE_OK;
}

/* ---- Printing ---- */

static void add_word(mr_buffer *script, const char *before, const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./:@=-";
    const char *quote = *word && !word[strspn(word, plain)] ? "" : "'";
    mr_buffer_add(script, before);
    mr_buffer_add(script, quote);
    for (; *word; word++)
        mr_buffer_append(script, *word == '\'' ? mr_text_of("'\\''") : (mr_text){word, 1});
    mr_buffer_add(script, quote);
}

static void write_script(mr_buffer *script, const char *name, const setup *s, char *const *extra) {
    if (s->content) {
        add_word(script, "mkdir -p ", s->folder.text);
        if (member(s->entry, "keep_file"))
            add_word(script, "\ntest -e ", s->file.text);
        add_word(script, member(s->entry, "keep_file") ? " || cat > " : "\ncat > ", s->file.text);
        mr_buffer_add(script, " <<'END'\n");
        mr_buffer_add(script, s->content);
        mr_buffer_add(script, "\nEND\n");
    }
    json_object_object_foreach(member(s->entry, "environment"), variable, value) {
        add_word(script, *text_of(value) ? "export " : "unset ", variable);
        if (*text_of(value))
            add_word(script, "=", text_of(value));
        mr_buffer_add(script, "\n");
    }
    mr_buffer_add(script, name);
    json_object *flags = member(s->entry, "arguments");
    for (size_t i = 0; i < mr_json_count(flags); i++) {
        json_object *flag = json_object_array_get_idx(flags, i);
        for (size_t j = 0; j < mr_json_count(flag); j++)
            add_word(script, j ? " " : " \\\n  ", text_of(json_object_array_get_idx(flag, j)));
    }
    for (; *extra; extra++)
        add_word(script, " ", *extra);
    mr_buffer_add(script, "\n");
}

moraine_status mr_agent_print(const mr_agent *agent, const mr_agent_server *server, char *const *extra,
                              moraine_error *error) {
    mr_agent_server shown = *server;
    if (shown.key.length)
        shown.key = mr_text_of("YOUR_KEY");
    setup s;
    mr_buffer script = {0};
    moraine_status status = make_setup(agent, &shown, &s, error);
    if (status == MORAINE_OK)
        write_script(&script, agent->name, &s, extra);
    if (script.failed)
        status = mr_fail_memory(error, "the agent's settings");
    if (status == MORAINE_OK)
        mr_console_write(stdout, mr_buffer_text(&script));
    mr_buffer_free(&script);
    json_object_put(s.entry);
    return status;
}

/* ---- Running ---- */

static moraine_status apply(const setup *s, moraine_error *error) {
    if (s->content && !(member(s->entry, "keep_file") && mr_path_exists(s->file.text)))
        MR_TRY(mr_file_replace(s->file.text, s->content, strlen(s->content), error));
    json_object_object_foreach(member(s->entry, "environment"), variable, value) {
        MR_TRY(mr_program_set_variable(variable, text_of(value), error));
    }
    return MORAINE_OK;
}

static moraine_status execute(const setup *s, const char *program, char *const *extra, int *exit_status,
                              moraine_error *error) {
    json_object *flags = member(s->entry, "arguments");
    size_t count = 1;
    for (size_t i = 0; i < mr_json_count(flags); i++)
        count += mr_json_count(json_object_array_get_idx(flags, i));
    for (char *const *argument = extra; *argument; argument++)
        count++;
    const char **arguments = calloc(count + 1, sizeof *arguments), **next = arguments;
    if (!arguments)
        return mr_fail_memory(error, "the agent's arguments");
    *next++ = program;
    for (size_t i = 0; i < mr_json_count(flags); i++) {
        json_object *flag = json_object_array_get_idx(flags, i);
        for (size_t j = 0; j < mr_json_count(flag); j++)
            *next++ = text_of(json_object_array_get_idx(flag, j));
    }
    while (*extra)
        *next++ = *extra++;
    const moraine_status status = mr_program_exec(arguments, exit_status, error);
    free(arguments);
    return status;
}

moraine_status mr_agent_run(const mr_agent *agent, const mr_agent_server *server, const char *program,
                            char *const *extra, int *exit_status, moraine_error *error) {
    setup s;
    moraine_status status = make_setup(agent, server, &s, error);
    if (status == MORAINE_OK)
        status = apply(&s, error);
    if (status == MORAINE_OK)
        status = execute(&s, program, extra, exit_status, error);
    json_object_put(s.entry);
    return status;
}
