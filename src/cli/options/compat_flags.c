/* The table of llama.cpp's flags and variables (common/arg.cpp at f5e6915, and some that it has dropped) and
 * of Strata's flags. A flag that affects only speed or memory is never an error. One that would change the
 * output is either honoured or refused. The first row that matches counts. */
#include "cli/options/compat_flags.h"

#include "base/numbers.h"
#include "base/os.h"
#include "cli/options/option_table.h"

#include <stdlib.h>

#define ANY "*"
#define BARE NULL
#define ON MR_COMPAT_ON
#define OFF MR_COMPAT_OFF
#define SERVER .is_servers = true
#define SETS(name) .action = MR_COMPAT_SETS, .option = (name)
#define SETS_TO(name, text) SETS(name), .value = (text)
#define RESETS(name) .action = MR_COMPAT_RESETS, .option = (name)
#define IGNORED(text) .action = MR_COMPAT_IGNORED, .note = "ignored; " text
#define REFUSED(text) .action = MR_COMPAT_REFUSED, .note = (text)

#define DRAFTS_TUNED "speculative decoding is on, and tunes its number of drafts within --spec"
#define ENDS_AT_STOP "generation always ends at a stop token"
#define IS_DEFAULT "that is the default"
#define KEEPS_REASONING "a chat always keeps its earlier reasoning; only `serve` can drop it"
#define NOTHING_DROPPED "no part of a conversation is ever dropped"
#define OWN_LOG "the log has one form, and goes to standard error"
#define OWN_TEMPLATE "prompts always follow Qwen's chat templates"
#define PLAN_DECIDES "the plan divides the experts among VRAM, RAM and disk, within --vram and --ram"
#define REASONING_SEPARATE "reasoning is always returned separately from the content"
#define SAMPLER_OFF "that sampler is off"
#define SLOTS_SERVED "/slots is always served, and shows no text"
#define WHOLE_CONVERSATION "the repetition penalty always covers the whole conversation"

static const mr_compat_flag rows[] = {
    /* The model */
    {"--native", ANY, SETS("--model")},
    {"--ple-gguf --ple --shard", ANY, MR_COMPAT_NAMES_SHARD,
     .note = "the n-gram table is read from the model's own shards"},
    {"--pack", ANY, MR_COMPAT_NEEDS_MODEL,
     .note = "ignored; the GGUF files are read in place, without a pack"},
    {"-hfr --hf-repo", ANY, SETS("--hf-repo"), .names_model = true,
     .commands = MR_LOADING_COMMANDS | MR_COMMAND_PULL},
    {"--hf-file", ANY, SETS("--hf-file"), .names_model = true},
    {"-mu --model-url -dr --docker-repo", ANY,
     REFUSED("download the file yourself, or name its repository with -hf"), .names_model = true},
    {"--models-preset $MODELS_DIR", ANY, REFUSED("a server has one model: name it as MODEL"), SERVER,
     .names_model = true},
    {"--models-max --models-memory-margin --tags", ANY, IGNORED("a server has one model")},
    {"--models-autoload --no-models-autoload", BARE, IGNORED("a server has one model")},
    {"--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
     "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
     "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default",
     BARE, REFUSED("it is for another model")},
    {"--lora --lora-scaled", ANY, REFUSED("adapters are not supported: merge it into the model")},
    {"--rope-freq-base", "=0", IGNORED(IS_DEFAULT)},
    {"-gan --grp-attn-n", "=1", IGNORED(IS_DEFAULT)},
    {"--override-kv --rope-freq-base -gan --grp-attn-n -gaw --grp-attn-w --eos-ids --embd-gguf "
     "--native-dense-gguf",
     ANY, REFUSED("the model runs as its file describes it")},
    {"--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow", "=-1|=1", IGNORED(IS_DEFAULT)},
    {"--yarn-beta-fast", "=-1|=32", IGNORED(IS_DEFAULT)},
    {"--yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast", ANY,
     REFUSED("YaRN has the constants of its paper")},
    {"--rope-freq-scale", "=1", IGNORED(IS_DEFAULT)},
    {"--rope-freq-scale", ANY, REFUSED("give its reciprocal to --rope-scale")},

    /* Context, batching and the KV cache */
    {"-c --ctx-size", "0", RESETS("--max-context")},
    {"-c --ctx-size --kv-unified-per-slot", ANY, SETS("--max-context")},
    {"--slots $ENDPOINT_SLOTS", "", IGNORED(SLOTS_SERVED), .value_is_optional = true, SERVER},
    {"-np --parallel", "-1", RESETS("--batch")},
    {"-np --parallel --slots", "9|[123456789][0123456789]*", SETS_TO("--batch", "8"),
     .note = "8 requests are decoded together, and others wait"},
    {"-np --parallel --slots $N_PARALLEL", ANY, SETS("--batch")},
    {"--prefill", "auto", RESETS("--prefill")},
    {"--prefill", "auto:[123456789]*", MR_COMPAT_SETS_LIMIT, .option = "--max-prefill"},
    {"--prefill", "0", SETS_TO("--prefill", "1")},
    {"-b --batch-size -ub --ubatch-size --short-read $BATCH $UBATCH", ANY,
     IGNORED("the plan chooses the micro-batch, unless --prefill sets it")},
    {"--no-prefill-borrow", BARE, IGNORED("the plan chooses the micro-batch, unless --prefill sets it")},
    {"--kv", "fp16", SETS_TO("--kv", "f16")},
    {"--kv", "q4_0|k8v4", SETS_TO("--kv", "int8"), .note = "the KV cache is int8, its smallest type here"},
    {"-ctk -ctv --cache-type-k --cache-type-v", "f16|bf16|f32", SETS_TO("--kv", "f16"),
     .note = "the KV cache is f16 for both keys and values"},
    {"-ctk -ctv --cache-type-k --cache-type-v", "*q[458]_*", SETS_TO("--kv", "int8"),
     .note = "the KV cache is int8 for both keys and values"},
    {"-ctk -ctv --cache-type-k --cache-type-v", ANY, SETS("--kv")},
    {"-dt --defrag-thold", ANY, IGNORED("the KV cache is one pool that grows on demand; see --kv-resident")},
    {"--kv-grow -kvu --kv-unified -no-kvu --no-kv-unified -kvo --kv-offload -nkvo --no-kv-offload "
     "--swa-full",
     BARE, IGNORED("the KV cache is one pool that grows on demand; see --kv-resident")},
    {"--context-shift", BARE, REFUSED(NOTHING_DROPPED)},
    {"--keep", ANY, IGNORED(NOTHING_DROPPED)},
    {"--no-context-shift", BARE, IGNORED(NOTHING_DROPPED)},
    {"--no-cache-prompt", BARE, SETS_TO("--cache", "off"), SERVER},
    {"--cache-ram", "*[0123456789]",
     IGNORED("the plan sizes the prefix cache, unless the size has a unit, as in 8G")},
    {"--cache-reuse -cram -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step -cpent "
     "--checkpoint-every-n-tokens -sps --slot-prompt-similarity --slot-save-path --prompt-cache "
     "--prompt-cache-every --prompt-cache-root --turn-token --conversation-cache-mib "
     "--conversation-cache-slots --conversation-cache-min-free-mib --conversation-cache-min-tokens "
     "--session-min-free-mib $CACHE_RAM $CHECKPOINT_MIN_SPACING_NT",
     ANY, IGNORED("the prefix cache manages itself, within --cache-ram and --cache-dir")},
    {"--cache-prompt --cache-idle-slots --no-cache-idle-slots --prompt-cache-all --prompt-cache-ro "
     "--prompt-cache-tail",
     BARE, IGNORED("the prefix cache manages itself, within --cache-ram and --cache-dir")},

    /* Hardware */
    {"-t --threads", "-1|0", RESETS("--threads")},
    {"-t", ANY, SETS("--threads")},
    {"--pool-workers", ANY, MR_COMPAT_SETS_PLUS_ONE, .option = "--threads"},
    {"-tb --threads-batch --threads-http --numa --prio --prio-batch --poll --poll-batch -C --cpu-mask -Cr "
     "--cpu-range --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch "
     "--pool-affinity",
     ANY, IGNORED("threads are placed automatically, and --threads sets their number")},
    {"-ngl --gpu-layers --n-gpu-layers", "0", SETS_TO("--devices", "cpu")},
    {"-dev --device", "none", SETS_TO("--devices", "cpu")},
    {"--gpus", ANY, SETS("--devices")},
    {"-dev --device -ts --tensor-split -sm --split-mode -mg --main-gpu --rpc --layer-split --split-device "
     "--peer-device --peer-reserve-mib --peer-slots --peer-adapt-swaps --peer-prefill-rows "
     "--pipeline-windows",
     ANY, IGNORED("the plan splits the layers across the GPUs that --devices names")},
    {"--split-skip-if-fits", BARE,
     IGNORED("the plan splits the layers across the GPUs that --devices names")},
    {"--expert-cache", "auto", RESETS("--expert-cache")},
    {"--resident-cpu-experts", BARE, SETS("--resident-experts")},
    {"-fit --fit", ANY, IGNORED(PLAN_DECIDES), .value_is_optional = true},
    {"-ngl --gpu-layers --n-gpu-layers -ncmoe --n-cpu-moe -ncffn --n-cpu-ffn -ot --override-tensor -lm "
     "--load-mode -lzm --lazy-mode --tensor-read-lazy --moe-cache-mib -fitt --fit-target -fitc --fit-ctx "
     "--resident-budget-gib --memory-limit-mib --shared-expert-arena --ple-io --vram-segment-mib",
     ANY, IGNORED(PLAN_DECIDES)},
    {"-cmoe --cpu-moe --mlock --mmap --no-mmap -dio --direct-io -ndio --no-direct-io --no-host "
     "--op-offload --no-op-offload --vram-elastic",
     BARE, IGNORED(PLAN_DECIDES)},
    {"--moe-cache-cpu-share --pcie-mode --adapt-every --adapt-decay --adapt-min-gain --adapt-async "
     "--adapt-swaps --expert-profile-save --expert-profile-save-every",
     ANY, IGNORED("the expert cache tunes itself, and saves what it learns")},
    {"--expert-cache-per-layer --expert-cache-cpu-order", BARE,
     IGNORED("the expert cache tunes itself, and saves what it learns")},
    {"-fa --flash-attn", ANY, IGNORED("attention has one implementation"), .value_is_optional = true},
    {"--repack -nr --no-repack -cb --cont-batching -nocb --no-cont-batching --warmup --no-warmup "
     "--check-tensors -bs --backend-sampling --lora-init-without-apply --no-capture "
     "--no-token-graph --shared-late --keep-canonical",
     BARE, IGNORED("it is not needed here")},

    /* Speculative decoding */
    {"--mtp", ANY, RESETS("--mtp"), .is_for = mr_is_folder,
     .note = "a folder is not read; the MTP layer is the mtp-*.gguf file beside the model, if there is one"},
    {"-md --model-draft --spec-draft-model", ANY, SETS("--mtp")},
    {"--spec", "0", SETS_TO("--spec", "1")},
    {"--spec-type", "none", SETS_TO("--spec", "1")},
    {"--spec-default --spec-draft-backend-sampling --no-spec-draft-backend-sampling --spec-draft-cpu-moe "
     "-cmoed --cpu-moe-draft --spec-split --no-spec-split",
     BARE, IGNORED(DRAFTS_TUNED)},
    {"--spec-type --spec-draft-* --spec-ngram-* --spec-synth-* --draft --draft-n --draft-max --draft-min "
     "--draft-n-min --draft-p-min --draft-p-split -lcs --lookup-cache-static -lcd --lookup-cache-dynamic "
     "--suffix-draft --lookup-chain --lookup-chain-min --mtp-window --mtp-max-t --mtp-hnorm --mtp-q4",
     ANY, IGNORED(DRAFTS_TUNED)},
    {"-hfd -hfrd --hf-repo-draft -ngld --gpu-layers-draft --n-gpu-layers-draft -devd --device-draft -otd "
     "--override-tensor-draft -ncmoed --n-cpu-moe-draft -ctkd --cache-type-k-draft -ctvd "
     "--cache-type-v-draft -cd --ctx-size-draft -td --threads-draft -tbd --threads-batch-draft -Cd "
     "--cpu-mask-draft -Crd --cpu-range-draft -Cbd --cpu-mask-batch-draft --cpu-strict-draft "
     "--cpu-strict-batch-draft --prio-draft --prio-batch-draft --poll-draft --poll-batch-draft",
     ANY, IGNORED("drafts come from the MTP layer beside the model, which the plan places")},

    /* Sampling */
    {"-n --predict --n-predict", "-[12]", RESETS("--max-new")},
    {"-n --predict --n-predict", ANY, SETS("--max-new")},
    {"-s --seed", ANY, IGNORED("a request sends its own seed, or gets a random one"),
     .commands = MR_COMMAND_SERVE},
    {"-s --seed", "-1", RESETS("--seed")},
    {"-s", ANY, SETS("--seed")},
    {"--temp", ANY, SETS("--temperature")},
    {"--top-k", "-1", SETS_TO("--top-k", "0")},
    {"--repeat-penalty", ANY, SETS("--repetition-penalty")},
    {"--repeat-last-n", "-1|64", IGNORED(WHOLE_CONVERSATION)},
    {"--repeat-last-n", ANY, REFUSED(WHOLE_CONVERSATION)},
    {"--xtc-probability --dry-multiplier --dynatemp-range --mirostat", "=0", IGNORED(SAMPLER_OFF)},
    {"--typical --typical-p", "=1", IGNORED(SAMPLER_OFF)},
    {"--top-nsigma --top-n-sigma --adaptive-target", "-*", IGNORED(SAMPLER_OFF)},
    {"--top-nsigma --top-n-sigma", "=0", IGNORED(SAMPLER_OFF)},
    {"--xtc-threshold --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker "
     "--adaptive-decay --dynatemp-exp --mirostat-lr --mirostat-ent",
     ANY, IGNORED(SAMPLER_OFF)},
    {"--xtc-probability --dry-multiplier --dynatemp-range --mirostat --typical --typical-p --top-nsigma "
     "--top-n-sigma --adaptive-target --samplers --sampler-seq --sampling-seq",
     ANY, REFUSED("the samplers are penalties, temperature, top-k, top-p and min-p, in that order")},
    {"-l --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt",
     ANY, REFUSED("only a request to `moraine serve` can constrain or stop its answer")},
    {"--stop-eos", BARE, IGNORED(ENDS_AT_STOP)},
    {"--ignore-eos", BARE, REFUSED(ENDS_AT_STOP)},

    /* Prompts and reasoning */
    {"-f --file", ANY, SETS("--prompt-file"), .commands = MR_COMMAND_RUN | MR_COMMAND_TOKENIZE},
    {"-f --file -p --prompt --tokens-file", ANY, IGNORED("each request brings its prompt"),
     .commands = MR_COMMAND_SERVE},
    {"-sys --system-prompt", ANY, SETS("--system")},
    {"-sysf --system-prompt-file", ANY, MR_COMPAT_SETS_FROM_FILE, .option = "--system"},
    {"-rea --reasoning", "auto|-1", RESETS("--think")},
    {"-rea --reasoning", ON, SETS_TO("--think", "on")},
    {"-rea --reasoning", OFF, SETS_TO("--think", "off")},
    {"-rea --reasoning", ANY, SETS("--think")},
    {"--reasoning-effort", "default", RESETS("--reasoning-effort")},
    {"--reasoning-effort", "none", SETS_TO("--think", "off")},
    {"--reasoning-budget", "0", SETS_TO("--think", "off")},
    {"--reasoning-budget", "-1", RESETS("--think-budget"), .commands = MR_COMMAND_SERVE},
    {"--reasoning-budget", ANY, SETS("--think-budget"), .commands = MR_COMMAND_SERVE},
    {"--reasoning-budget", "-1", IGNORED(IS_DEFAULT)},
    {"--reasoning-budget", ANY, REFUSED("only `serve` has a budget: lower --reasoning-effort"),
     .commands = MR_COMMAND_RUN},
    {"--reasoning-budget $THINK_BUDGET", ANY, IGNORED("this command does not reason")},
    {"--reasoning-budget-message $THINK_BUDGET_MESSAGE", ANY,
     REFUSED("thinking that reaches its budget is closed in fixed words")},
    {"--reasoning-format $THINK", "auto|deepseek", IGNORED(REASONING_SEPARATE)},
    {"--reasoning-format", ANY, REFUSED(REASONING_SEPARATE)},
    {"--skip-chat-parsing", BARE, REFUSED(REASONING_SEPARATE)},
    {"--reasoning-preserve", BARE, SETS_TO("--preserve-thinking", "on"), .commands = MR_COMMAND_SERVE},
    {"--no-reasoning-preserve", BARE, SETS_TO("--preserve-thinking", "off"), .commands = MR_COMMAND_SERVE},
    {"--reasoning-preserve", BARE, IGNORED(KEEPS_REASONING)},
    {"--no-reasoning-preserve", BARE, REFUSED(KEEPS_REASONING)},
    {"--chat-template-kwargs", ANY, .action = MR_COMPAT_TEMPLATE_ARGUMENTS},
    {"--jinja --no-skip-chat-parsing -cnv --conversation --prefill-assistant", BARE, IGNORED(OWN_TEMPLATE)},
    {"--chat-template --chat-template-file --in-prefix --in-suffix", ANY, REFUSED(OWN_TEMPLATE)},
    {"--no-jinja -no-cnv --no-conversation --in-prefix-bos --spm-infill", BARE, REFUSED(OWN_TEMPLATE)},
    {"--no-prefill-assistant", BARE, REFUSED("an assistant's message at the end is always continued"),
     SERVER},
    {"--no-escape", BARE, IGNORED("a prompt is taken as it is typed")},
    {"-bf --binary-file", ANY, REFUSED("a prompt is UTF-8 text, taken as it is typed")},
    {"-e --escape", BARE, REFUSED("a prompt is UTF-8 text, taken as it is typed")},
    {"-sp --special", BARE, REFUSED("an answer never shows control tokens"),
     .commands = MR_COMMAND_RUN | MR_COMMAND_SERVE},
    {"-st --single-turn -i --interactive -if --interactive-first -mli --multiline-input --simple-io", BARE,
     IGNORED("`run` answers once if it has a prompt, and otherwise chats")},

    /* Images */
    {"--vision", "|on", SETS_TO("--vision", "gpu"), .value_is_optional = true},
    {"--vision", "no", SETS_TO("--vision", "off")},
    {"-mm", ANY, SETS("--mmproj")},
    {"--no-mmproj --no-mmproj-auto", BARE, SETS_TO("--mmproj", "off")},
    {"--no-mmproj-offload", BARE, SETS_TO("--vision", "cpu")},
    {"-mmdev --mmproj-device", "none", SETS_TO("--vision", "cpu")},
    {"-mmdev --mmproj-device --mtmd-batch-max-tokens", ANY,
     IGNORED("the vision encoder is found beside the model, and runs where --vision says")},
    {"--mmproj-auto --mmproj-offload", BARE,
     IGNORED("the vision encoder is found beside the model, and runs where --vision says")},
    {"-mmu --mmproj-url", ANY, REFUSED("`moraine pull` downloads a release with its vision encoder")},
    {"--image-min-tokens", "-1", RESETS("--image-min-tokens")},
    {"--image-max-tokens", "-1", RESETS("--image-max-tokens")},
    {"--media-path --video-*", ANY, IGNORED("a request carries its images itself, and no video")},
    {"--media-allow-private-urls", BARE, IGNORED("a request carries its images itself, and no video")},
    {"--audio --video --tts-*", ANY, REFUSED("the model reads text and images, and writes text")},

    /* The server */
    {"--serve", BARE, REFUSED("use `moraine serve`"), .commands = MR_COMMAND_RUN},
    {"--serve", BARE, IGNORED("the command says what to do")},
    {"-a --alias", ANY, SETS("--model-name")},
    {"--api-key-file", ANY, MR_COMPAT_SETS_FROM_FILE, .option = "--api-key", SERVER},
    {"--sleep-idle-seconds", "-1", SETS_TO("--idle-unload", "off")},
    {"--sleep-idle-seconds", ANY, SETS("--idle-unload")},
    {"--ssl-key-file --ssl-cert-file", ANY, REFUSED("the server has no TLS: put a proxy in front"), SERVER},
    {"--api-prefix --path --cors-methods --cors-headers $STATIC_PATH", ANY,
     REFUSED("the routes and the web page are fixed: put a proxy in front"), SERVER},
    {"--connect", BARE, REFUSED("the routes and the web page are fixed: put a proxy in front"), SERVER},
    {"--embedding --embeddings --rerank --reranking", BARE, REFUSED("the server only generates text"),
     SERVER},
    {"--pooling --embd-normalize", ANY, IGNORED("the server makes no embeddings")},
    {"--tools --tools-runtime --mcp-servers-config --mcp-servers-json", ANY,
     IGNORED("the server runs no tools: clients bring and run their own"), SERVER},
    {"-ag --agent -no-ag --no-agent --allow-unauthenticated-tools --ui-mcp-proxy --webui-mcp-proxy "
     "--no-ui-mcp-proxy --no-webui-mcp-proxy --ui-mcp-proxy-allow-private-urls",
     BARE, IGNORED("the server runs no tools: clients bring and run their own"), SERVER},
    {"--ui-config --webui-config --ui-config-file --webui-config-file", ANY,
     IGNORED("the web page is always served, and has its own settings"), SERVER},
    {"--ui --webui --no-ui --no-webui", BARE,
     IGNORED("the web page is always served, and has its own settings"), SERVER},
    {"--no-slots", BARE, IGNORED(SLOTS_SERVED), SERVER},
    {"-to --timeout --sse-ping-interval --connect-code", ANY,
     IGNORED("the server has its own time limits and routes"), SERVER},
    {"--metrics --props --reuse-port --cors-credentials --no-cors-credentials $ENDPOINT_METRICS "
     "$ENDPOINT_PROPS",
     BARE, IGNORED("the server has its own time limits and routes"), SERVER},

    /* Logs, and flags that are commands */
    {"-co --color --log-colors", ANY, IGNORED(OWN_LOG), .value_is_optional = true},
    {"--log-file --log-prompts-dir -lv --verbosity --log-verbosity -ptc --print-token-count", ANY,
     IGNORED(OWN_LOG)},
    {"-v --verbose --log-verbose --log-disable --log-jsonl --no-log-jsonl --log-prefix --no-log-prefix "
     "--log-timestamps --no-log-timestamps --verbose-prompt --display-prompt --no-display-prompt --perf "
     "--no-perf --show-timings --no-show-timings --stats",
     BARE, IGNORED(OWN_LOG)},
    {"-o --output --output-file", ANY, REFUSED("redirect standard output")},
    {"--server-base", ANY, REFUSED("`run` loads the model itself; any OpenAI client can call a server")},
    {"--usage", BARE, SETS("--help")},
    {"--version -cl --cache-list --completion-bash --list-devices", BARE,
     REFUSED("`moraine --help` lists the commands")},
};

/* Glob matching, up to a | or a space in `pattern`: literal characters, *, and sets such as [458]. */
static bool matches_glob(const char *pattern, mr_text value) {
    if (*pattern == '*') {
        while (value.length && !matches_glob(pattern + 1, value))
            value = mr_text_skip(value, 1);
        return matches_glob(pattern + 1, value);
    }
    const bool ended = strchr("| ", *pattern), set = *pattern == '[';
    if (ended || !value.length)
        return ended && !value.length;
    const size_t choices = set ? strcspn(pattern + 1, "]") : 1;
    return memchr(pattern + set, *value.data, choices) &&
           matches_glob(pattern + choices + (set ? 2 : 0), mr_text_skip(value, 1));
}

static const char *next_choice(const char *pattern) {
    const char *separator = strpbrk(pattern, "| ");
    return separator ? separator + 1 : NULL;
}

bool mr_compat_matches(const char *pattern, const char *value) {
    char *end;
    const double number = strtod(value, &end);
    for (; pattern; pattern = next_choice(pattern))
        if (*pattern == '=' ? end > value && !*end && number == strtod(pattern + 1, NULL)
                            : matches_glob(pattern, mr_text_of(value)))
            return true;
    return false;
}

static bool is_named(const mr_compat_flag *row, const char *name, mr_command_id command) {
    return (row->commands ? row->commands : MR_LOADING_COMMANDS) & command &&
           mr_compat_matches(row->names, name);
}

const mr_compat_flag *mr_compat_find(const char *name, mr_command_id command) {
    for (const mr_compat_flag *row = rows; row < rows + MR_COUNT(rows); row++)
        if (is_named(row, name, command))
            return row;
    return NULL;
}

const mr_compat_flag *mr_compat_match(const char *name, const char *value, mr_command_id command) {
    for (const mr_compat_flag *row = rows; row < rows + MR_COUNT(rows); row++)
        if (is_named(row, name, command) && (!row->pattern || mr_compat_matches(row->pattern, value)) &&
            (!row->is_for || row->is_for(value)))
            return row;
    return NULL;
}

bool mr_compat_is_switch(const char *argument) {
    return mr_compat_matches(ON "|" OFF "|auto|gpu|cpu|no|-1", argument) ||
           (*argument && !argument[strspn(argument, "0123456789")]);
}

static void print_row(const mr_compat_flag *row) {
    fputs("|", stdout);
    for (const char *name = row->names; name; name = next_choice(name))
        printf(" `%s%.*s`", *name == '$' ? "$LLAMA_ARG_" : "", (int)strcspn(name + 1, " ") + (*name != '$'),
               name + (*name == '$'));
    fputs(" |", stdout);
    for (const char *value = row->pattern; value; value = next_choice(value)) {
        value += *value == '=';
        const int length = (int)strcspn(value, "|");
        printf(length ? " `%.*s`" : " none", length, value);
    }
    fputs(" | ", stdout);
    if (row->action == MR_COMPAT_RESETS)
        fputs("the default of ", stdout);
    if (row->option)
        printf("`%s%s%s`%s", row->option, row->value ? " " : "", row->value ? row->value : "",
               row->note ? ": " : "");
    static const char *const words[MR_COMPAT_REFUSED + 1] = {
        [MR_COMPAT_SETS_PLUS_ONE] = ", plus one",
        [MR_COMPAT_SETS_FROM_FILE] = ", from the file",
        [MR_COMPAT_TEMPLATE_ARGUMENTS] =
            "enable_thinking, reasoning_effort and preserve_thinking, as their flags",
        [MR_COMPAT_REFUSED] = "refused; "};
    printf("%s%s |\n", words[row->action] ? words[row->action] : "", row->note ? row->note : "");
}

void mr_compat_print(void) {
    puts("| Flags of llama.cpp and Strata | Value | Here (the first row that matches) |\n|---|---|---|");
    for (const mr_compat_flag *row = rows; row < rows + MR_COUNT(rows); row++)
        print_row(row);
}
