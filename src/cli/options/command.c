/* The name and the help text of each command. cli/commands.c maps each to the code that runs it. */
#include "cli/options/command.h"

const mr_command mr_commands[] = {
    {
        .name = "run",
        .id = MR_COMMAND_RUN,
        .synopsis = "[-p TEXT] [OPTIONS]",
        .summary = "answer a prompt, or chat",
        .details =
            "Answers a prompt. Without one it chats, taking a message from each line of standard input.\n"
            "With one, piped text goes before it.\n"
            "The answer goes to standard output, the reasoning to standard error.",
    },
    {
        .name = "serve",
        .id = MR_COMMAND_SERVE,
        .synopsis = "[OPTIONS]",
        .summary = "serve the OpenAI and Anthropic APIs, and a web page",
        .details =
            "Serves the OpenAI and Anthropic APIs, and a web page for chatting and watching the machine.\n"
            "SIGTERM lets running requests finish; Ctrl-C cancels them.",
    },
    {
        .name = "launch",
        .id = MR_COMMAND_LAUNCH,
        .synopsis = "AGENT [MODEL] [OPTIONS] [-- ARGUMENTS]",
        .summary = "run a coding agent, such as Claude Code or Codex, on the model",
        .details =
            "Runs an installed AGENT (claude, codex, opencode, hermes or aider) with the settings for this\n"
            "server, and passes it ARGUMENTS. The agent's own config files are not edited.\n"
            "If no server runs, one is started with MODEL and any options of `moraine serve`, and stays\n"
            "until `moraine stop`. The exit status is the agent's.",
    },
    {
        .name = "status",
        .id = MR_COMMAND_STATUS,
        .synopsis = "[OPTIONS]",
        .summary = "show what the running server is doing",
        .details =
            "Shows the state of the server that `moraine serve` would start with the same config file and\n"
            "environment. The exit status is 1 if there is none.",
    },
    {
        .name = "stop",
        .id = MR_COMMAND_STOP,
        .synopsis = "[OPTIONS]",
        .summary = "shut the running server down",
        .details =
            "Shuts the server down, and waits until it has ended. Running requests may finish; a second\n"
            "`moraine stop` cancels them.",
    },
    {
        .name = "list",
        .id = MR_COMMAND_LIST,
        .synopsis = "[OPTIONS]",
        .summary = "show the models that can be downloaded, and which suit this PC",
        .details =
            "Shows the releases that can be downloaded and how each would fit this PC, and recommends one.",
    },
    {
        .name = "pull",
        .id = MR_COMMAND_PULL,
        .synopsis = "NAME [OPTIONS]",
        .summary = "download a model",
        .details =
            "Downloads a release with its MTP layer and its vision encoder, and prints the model's path.\n"
            "After any interruption, the same command continues. `moraine list` shows the names.\n"
            "USER/REPO[:QUANT] names any repository on Hugging Face.",
    },
    {
        .name = "rm",
        .id = MR_COMMAND_RM,
        .synopsis = "NAME [OPTIONS]",
        .summary = "remove a download",
        .details = "Removes the files of a release, whole or partial. Those that another release shares stay "
                   "with it.",
    },
    {
        .name = "plan",
        .id = MR_COMMAND_PLAN,
        .synopsis = "[OPTIONS]",
        .summary = "show what would go to VRAM, RAM and disk",
        .details =
            "Shows what would go to VRAM, RAM and disk, without loading: on this PC, or on the one that\n"
            "--assume-vram and --assume-ram describe.",
    },
    {
        .name = "logits",
        .id = MR_COMMAND_LOGITS,
        .synopsis = "--tokens-file FILE --out FILE [OPTIONS]",
        .summary = "write the logits for a list of token ids",
        .details = "Writes a row of little-endian f32 logits for each position, one value for each token id.",
    },
    {
        .name = "tokenize",
        .id = MR_COMMAND_TOKENIZE,
        .synopsis = "[-p TEXT] [OPTIONS]",
        .summary = "print the token ids of a text",
        .details = "Prints the token ids of a text, by default of standard input.",
    },
    {
        .name = "perplexity",
        .id = MR_COMMAND_PERPLEXITY,
        .synopsis = "[--prompt-file FILE] [OPTIONS]",
        .summary = "measure the perplexity of a text",
        .details = "Cuts the text into windows, and scores each token but the first of a window.",
    },
    {
        .name = "bench",
        .id = MR_COMMAND_BENCH,
        .synopsis = "[--tests LIST] [OPTIONS]",
        .summary = "measure prefill and decode speed",
        .details =
            "Measures speed on random token ids. pp512 is a prefill of 512 tokens, tg128 decodes 128 "
            "tokens,\n"
            "tg128@32k does so after 32,768 tokens, and tg32x4 runs 32 passes of 4 tokens, as in verifying "
            "drafts.\n"
            "dr128x3 times three MTP drafts. gen128x4 has 4 requests generate 128 tokens each, spec128x4 "
            "does so\n"
            "with speculative decoding, and mix32kx3 is a prefill of 32,768 tokens while 3 requests decode.\n"
            "The default tests are pp512,pp4096,tg128.\n"
            "With --url, runs the standard benchmark's stages against that server; see docs/benchmark.md.",
    },
    {
        .name = "doctor",
        .id = MR_COMMAND_DOCTOR,
        .synopsis = "[--calibrate] [OPTIONS]",
        .summary = "check this PC and its GPUs, and say what to fix",
        .details =
            "Lists the CPU, RAM, disk, limits and GPUs, measures their speeds, reruns each GPU's self-test,\n"
            "and names a remedy for each problem. The output is fit to paste into a bug report. The disk is\n"
            "that of MODEL, or else of the downloads. The exit status is 1 if a GPU cannot be used.\n"
            "With --calibrate, it also runs MODEL for a minute or so, and saves what the self-tuning "
            "learns.\n"
            "Give it the hardware options that you run the model with.",
    },
    {0},
};

const mr_command *mr_command_find(const char *name) {
    for (const mr_command *command = mr_commands; command->name; command++)
        if (!strcmp(command->name, name))
            return command;
    return NULL;
}

bool mr_command_takes_model(const mr_command *command) {
    return !(command->id & (MR_COMMAND_PULL | MR_COMMAND_RM | MR_COMMAND_LIST | MR_CLIENT_COMMANDS));
}
