/* Prints --help and the manual page. */
#include "cli/options/help.h"

#include "base/numbers.h"
#include "cli/options/option_table.h"

static const char purpose[] = "Runs Qwen3.8-Flash-Next on a GPU and the CPU together.";
static const char about_model[] =
    "MODEL is a name that `moraine list` shows, any shard of a GGUF, or its folder.\n"
    "Without it, the built-in test model is used.";

typedef struct usage_text {
    char text[64];
} usage_text;

static usage_text usage_of(const mr_option *o) {
    usage_text f;
    snprintf(f.text, sizeof f.text, "%s%s%s%s%s", o->alias ? o->alias : "", o->alias ? ", " : "", o->name,
             o->value_name ? " " : "", o->value_name ? o->value_name : "");
    return f;
}

static const char *operand_of(const mr_command *command) {
    return mr_command_takes_model(command) ? "[MODEL] " : "";
}

void mr_help_overview(FILE *stream) {
    fprintf(stream, "Usage: moraine COMMAND [MODEL] [OPTIONS]\n\n%s\n\nCommands:\n", purpose);
    for (const mr_command *command = mr_commands; command->name; command++)
        fprintf(stream, "  %-10s %s\n", command->name, command->summary);
    fprintf(stream,
            "\n%s\n`moraine COMMAND --help` lists the options, `moraine --version` the version.\n"
            "`moraine --generate man|bash|zsh|fish` prints the manual page or a shell's completions,\n"
            "and `moraine --generate flags` what becomes of llama.cpp's and Strata's flags.\n",
            about_model);
}

void mr_help_command(const mr_command *command) {
    printf("Usage: moraine %s %s%s\n\n%s\n", command->name, operand_of(command), command->synopsis,
           command->details);
    if (mr_command_takes_model(command))
        puts(about_model);
    const char *heading = NULL; /* not printed yet */
    for (const mr_option *o = mr_options; o < mr_options_end; o++) {
        heading = o->heading ? o->heading : heading;
        if (!(o->commands & command->id))
            continue;
        if (heading)
            printf("\n%s:\n", heading);
        heading = NULL;
        if (strlen(usage_of(o).text) > 25)
            printf("  %s\n  %-25s %s\n", usage_of(o).text, "", o->help);
        else
            printf("  %-25s %s\n", usage_of(o).text, o->help);
    }
}

/* ---- The manual page ---- */

/* Prints lines of text, in which `code` is bold. */
static void roff(const char *text) {
    bool bold = false;
    fputs("\\&", stdout);
    for (; *text; text++) {
        bold ^= *text == '`';
        const char *escape = *text == '`'    ? (bold ? "\\fB" : "\\fR")
                             : *text == '-'  ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '~'  ? "\\(ti"
                             : *text == '\n' ? "\n\\&"
                                             : NULL;
        if (escape)
            fputs(escape, stdout);
        else
            putchar(*text);
    }
    putchar('\n');
}

static void roff_item(const char *term, const char *text) {
    fputs(".TP\n.B\n", stdout);
    roff(term);
    roff(text);
}

static void roff_options(void) {
    for (const mr_option *o = mr_options; o < mr_options_end; o++) {
        if (o->heading) {
            fputs(o == mr_options ? ".SH OPTIONS\n" : ".SS\n", stdout);
            roff(o == mr_options
                     ? "Defaults are in parentheses, and the commands that take an option in brackets."
                     : o->heading);
        }
        roff_item(usage_of(o).text, o->help);
        const char *separator = "[";
        for (const mr_command *command = mr_commands; command->name; command++) {
            if (o->commands & command->id) {
                printf("%s%s", separator, command->name);
                separator = ", ";
            }
        }
        puts("]");
    }
}

void mr_help_manual(void) {
    static const struct {
        const char *section, *term, *text;
    } items[] = {
        {"FILES", "~/.config/moraine/config.json",
         "A JSON object of options, named without their dashes. Those under a command's name are for it "
         "alone.\n"
         "Flags take precedence."},
        {NULL, "~/.local/share/moraine/models", "Downloaded models, a folder for each."},
        {NULL, "~/.local/state/moraine",
         "Expert profiles, speculative decoding statistics and self-test results."},
        {"ENVIRONMENT", "MORAINE_HOME",
         "One folder in place of the three above, which also follow the XDG variables."},
        {NULL, "MORAINE_API_KEY", "The server's key."},
        {NULL, "HF_ENDPOINT, HF_TOKEN",
         "A mirror of the Hugging Face Hub, and the token to send to the hub."},
        {NULL, "https_proxy, no_proxy, SSL_CERT_FILE",
         "The proxy for downloads, and the CA certificates to trust."},
        {"EXIT STATUS", "0", "Done."},
        {NULL, "1", "Failed or interrupted."},
        {NULL, "2", "Wrong usage."},
    };
    printf(".TH MORAINE 1 \"\" \"moraine " MORAINE_VERSION "\"\n.nh\n.ad l\n.SH NAME\n"
           "moraine \\- run a large language model on one PC\n.SH SYNOPSIS\n.B moraine\n"
           "COMMAND [MODEL] [OPTIONS]\n.SH DESCRIPTION\n");
    roff(purpose);
    roff(about_model);
    puts(".SH COMMANDS");
    for (const mr_command *command = mr_commands; command->name; command++) {
        char usage[256];
        snprintf(usage, sizeof usage, "%s %s%s", command->name, operand_of(command), command->synopsis);
        roff_item(usage, command->details);
    }
    roff_options();
    for (size_t i = 0; i < MR_COUNT(items); i++) {
        if (items[i].section)
            printf(".SH %s\n", items[i].section);
        roff_item(items[i].term, items[i].text);
    }
}
