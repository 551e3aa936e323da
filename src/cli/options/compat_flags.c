/* The table of llama.cpp and Strata flags. A flag that affects only speed or memory is never an error. One
 * that would change the output is either honoured or refused. docs/switching.md lists them all. */
#include "cli/options/compat_flags.h"

#include "base/numbers.h"
#include "base/os.h"
#include "cli/options/option_table.h"

#define ANY "*"
#define BARE NULL
#define SETS(name) .action = MR_COMPAT_SETS, .option = (name)
#define SETS_TO(name, text) SETS(name), .value = (text)
#define RESETS(name) .action = MR_COMPAT_RESETS, .option = (name)
#define IGNORED(text) .action = MR_COMPAT_IGNORED, .note = "ignored; " text
#define REFUSED(text) .action = MR_COMPAT_REFUSED, .note = (text)

#define AS_INT8 "the KV cache is int8, its smallest type here"
#define PLAN_DECIDES "the plan divides the experts among VRAM, RAM and disk, within --vram and --ram"
#define DRAFTS_TUNED "speculative decoding is on, and tunes its number of drafts within --spec"
#define REASONING_SEPARATE "reasoning is always returned separately from the content"
#define SLOTS_SERVED "/slots is always served, and shows no text"
#define OWN_TEMPLATE "prompts always follow Qwen's chat templates"

static const mr_compat_flag rows[] = {
    /* Strata */
    {"--native", ANY, SETS("--model")},
    {"--ple-gguf", ANY, MR_COMPAT_NAMES_SHARD,
     .note = "the n-gram table is read from the model's own shards"},
    {"--pack", ANY, MR_COMPAT_NEEDS_MODEL,
     .note = "ignored; the GGUF files are read in place, without a pack"},
    {"--expert-cache", "auto", RESETS("--expert-cache")},
    {"--pool-workers", ANY, MR_COMPAT_SETS_PLUS_ONE, .option = "--threads"},
    {"--prefill", "auto", RESETS("--prefill")},
    {"--prefill", "auto:[123456789]*", MR_COMPAT_SETS_LIMIT, .option = "--max-prefill"},
    {"--prefill", "0", SETS_TO("--prefill", "1")},
    {"--mtp", ANY, RESETS("--mtp"), .is_for = mr_is_folder,
     .note = "a folder is not read; the MTP layer is the mtp-*.gguf file beside the model, if there is one"},
    {"--spec", "0", SETS_TO("--spec", "1")},
    {"--kv", "fp16", SETS_TO("--kv", "f16")},
    {"--kv", "q4_0", SETS_TO("--kv", "int8"), .note = AS_INT8},
    {"--kv", "k8v4", SETS_TO("--kv", "int8"), .note = AS_INT8},
    {"--kv-grow", BARE, IGNORED("the KV cache always grows on demand")},
    {"--slots", "", IGNORED(SLOTS_SERVED), .value_is_optional = true}, /* llama.cpp's */
    {"--slots", ANY, SETS("--batch")},
    {"--vision", "", SETS_TO("--vision", "gpu"), .value_is_optional = true},
    {"--vision", "on", SETS_TO("--vision", "gpu")},
    {"--vision", "no", SETS_TO("--vision", "off")},
    {"--tokens-file", ANY, IGNORED("each request brings its prompt"), .commands = MR_COMMAND_SERVE},
    {"--stop-eos", BARE, IGNORED("generation always ends at a stop token")},

    /* llama.cpp */
    {"-c --ctx-size", "0", RESETS("--max-context")},
    {"-c --ctx-size", ANY, SETS("--max-context")},
    {"-t --threads", "-1", RESETS("--threads")},
    {"-t", ANY, SETS("--threads")},
    {"-np --parallel", "-1", RESETS("--batch")},
    {"-np --parallel", ANY, SETS("--batch")},
    {"-n --predict --n-predict", "-[12]", RESETS("--max-new")},
    {"-n --predict --n-predict", ANY, SETS("--max-new")},
    {"-s --seed", "-1", RESETS("--seed")},
    {"-s", ANY, SETS("--seed")},
    {"--temp", ANY, SETS("--temperature")},
    {"--repeat-penalty", ANY, SETS("--repetition-penalty")},
    {"-f --file", ANY, SETS("--prompt-file"), .commands = MR_COMMAND_RUN | MR_COMMAND_TOKENIZE},
    {"-sys --system-prompt", ANY, SETS("--system")},
    {"-a --alias", ANY, SETS("--model-name")},
    {"-rea --reasoning", "auto", RESETS("--think")},
    {"-rea --reasoning", ANY, SETS("--think")},
    {"--reasoning-budget", "0", SETS_TO("--think", "off")},
    {"--reasoning-budget", "-1", IGNORED("only a request limits its thinking")},
    {"--reasoning-budget", ANY, REFUSED("lower --reasoning-effort, or send reasoning_budget_tokens")},
    {"--reasoning-format", "auto", IGNORED(REASONING_SEPARATE)},
    {"--reasoning-format", "deepseek", IGNORED(REASONING_SEPARATE)},
    {"--reasoning-format", ANY, REFUSED(REASONING_SEPARATE)},
    {"--chat-template-kwargs", ANY, REFUSED("use --think and --reasoning-effort")},
    {"-md --model-draft --spec-draft-model", ANY, SETS("--mtp")},
    {"--spec-type", "none", SETS_TO("--spec", "1")},
    {"--spec-type --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min", ANY, IGNORED(DRAFTS_TUNED)},
    {"--draft-max --draft-min --draft-p-min -ngld --gpu-layers-draft", ANY, IGNORED(DRAFTS_TUNED)},
    {"-ctk -ctv --cache-type-k --cache-type-v", "*f[13][62]", SETS_TO("--kv", "f16"),
     .note = "the KV cache is f16 for both keys and values"},
    {"-ctk -ctv --cache-type-k --cache-type-v", "*q[458]_*", SETS_TO("--kv", "int8"),
     .note = "the KV cache is int8 for both keys and values"},
    {"-ctk -ctv --cache-type-k --cache-type-v", ANY, SETS("--kv")},
    {"-ngl --gpu-layers --n-gpu-layers", "0", SETS_TO("--devices", "cpu")},
    {"-dev --device", "none", SETS_TO("--devices", "cpu")},
    {"-dev --device -ts --tensor-split -sm --split-mode -mg --main-gpu", ANY,
     IGNORED("the plan splits the layers across the GPUs that --devices names")},
    {"-ngl --gpu-layers --n-gpu-layers -ncmoe --n-cpu-moe -ot --override-tensor", ANY, IGNORED(PLAN_DECIDES)},
    {"-lm --load-mode --moe-cache-mib -fitt --fit-target -fitc --fit-ctx", ANY, IGNORED(PLAN_DECIDES)},
    {"-fit --fit", ANY, IGNORED(PLAN_DECIDES), .value_is_optional = true},
    {"-cmoe --cpu-moe --mlock --no-mmap", BARE, IGNORED(PLAN_DECIDES)},
    {"-tb --threads-batch --threads-http --numa --prio --poll", ANY,
     IGNORED("threads are placed automatically, and --threads sets their number")},
    {"--cache-reuse -cram -ctxcp --ctx-checkpoints", ANY,
     IGNORED("the prefix cache manages itself within --cache-ram")},
    {"-cb --cont-batching -kvu --kv-unified --swa-full --no-context-shift --no-warmup --metrics", BARE,
     IGNORED("it is not needed here")},
    {"--no-slots", BARE, IGNORED(SLOTS_SERVED)},
    {"--no-webui --no-ui", BARE, IGNORED("the web page is always served")},
    {"-b --batch-size -ub --ubatch-size", ANY,
     IGNORED("the plan chooses the micro-batch, unless --prefill sets it")},
    {"-fa --flash-attn", ANY, IGNORED("attention has one implementation"), .value_is_optional = true},
    {"--jinja", BARE, IGNORED(OWN_TEMPLATE)},
    {"-mm", ANY, SETS("--mmproj")},
    {"--no-mmproj --no-mmproj-auto", BARE, SETS_TO("--mmproj", "off")},
    {"--mmproj-auto", BARE, IGNORED("the vision encoder is always looked for beside the model")},
    {"--mmproj-offload", BARE, IGNORED("images are encoded on the GPU unless --vision says otherwise")},
    {"--no-mmproj-offload", BARE, SETS_TO("--vision", "cpu")},
    {"-mmu --mmproj-url", ANY, REFUSED("`moraine pull` downloads a release with its vision encoder")},
    {"--image-min-tokens", "-1", RESETS("--image-min-tokens")},
    {"--image-max-tokens", "-1", RESETS("--image-max-tokens")},
    {"--lora --lora-scaled", ANY, REFUSED("adapters are not supported: merge it into the model")},
    {"--chat-template --chat-template-file", ANY, REFUSED(OWN_TEMPLATE)},
    {"--context-shift", BARE, REFUSED("no part of a conversation is ever dropped")},
    {"--api-key-file", ANY, REFUSED("put the key in $MORAINE_API_KEY, or in the config file")},
    {"--ssl-key-file --ssl-cert-file", ANY, REFUSED("the server has no TLS: put a proxy in front")},
    {"-hf -hfr --hf-repo", ANY, REFUSED("models are downloaded by name: see `moraine list`")},
};

static bool is_named(const mr_compat_flag *row, mr_text name, mr_command_id command) {
    if (!((row->commands ? row->commands : MR_LOADING_COMMANDS) & command))
        return false;
    for (const char *word = row->names; *word; word += strspn(word, " ")) {
        size_t length = strcspn(word, " ");
        if (mr_text_equal((mr_text){word, length}, name))
            return true;
        word += length;
    }
    return false;
}

const mr_compat_flag *mr_compat_find(mr_text name, mr_command_id command) {
    for (const mr_compat_flag *row = rows; row < rows + MR_COUNT(rows); row++)
        if (is_named(row, name, command))
            return row;
    return NULL;
}

/* Glob matching: literal characters, *, and sets such as [458]. */
static bool matches(const char *pattern, const char *value) {
    if (*pattern == '*') {
        while (*value && !matches(pattern + 1, value))
            value++;
        return matches(pattern + 1, value);
    }
    if (!*pattern || !*value)
        return *pattern == *value;
    const bool set = *pattern == '[';
    const size_t choices = set ? strcspn(pattern + 1, "]") : 1;
    return memchr(pattern + set, *value, choices) && matches(pattern + choices + (set ? 2 : 0), value + 1);
}

const mr_compat_flag *mr_compat_match(mr_text name, const char *value, mr_command_id command) {
    for (const mr_compat_flag *row = rows; row < rows + MR_COUNT(rows); row++)
        if (is_named(row, name, command) && (!row->pattern || matches(row->pattern, value)) &&
            (!row->is_for || row->is_for(value)))
            return row;
    return NULL;
}

bool mr_compat_is_switch(const char *argument) {
    static const char *const words[] = {"on", "off", "auto", "gpu", "cpu", "no"};
    for (size_t i = 0; i < MR_COUNT(words); i++)
        if (!strcmp(argument, words[i]))
            return true;
    return *argument && !argument[strspn(argument, "0123456789")];
}
