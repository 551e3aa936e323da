/* Generates bash, zsh and fish completions from the tables of commands, options and releases. */
#include "cli/options/help.h"
#include "cli/options/option_table.h"
#include "hub/catalog.h"

#define AGENTS "claude codex opencode hermes aider"
enum { WITHOUT_OPERAND = MR_COMMAND_LIST | MR_COMMAND_STATUS | MR_COMMAND_STOP };

static void print_names(void) {
    const mr_catalog catalog = mr_catalog_builtin();
    for (size_t i = 0; i < catalog.count; i++)
        printf("%s%s", i ? " " : "", catalog.releases[i].name);
}

/* Escapes text for use inside double quotes. The characters in `special` are escaped too. */
static void print_escaped(const char *text, const char *special) {
    for (; *text; text++) {
        if (strchr("\\\"$", *text) || strchr(special, *text))
            putchar('\\');
        putchar(*text);
    }
}

/* ---- bash ---- */

static void bash_value(const mr_option *o) {
    const char *words = mr_option_words(o);
    printf("    %s%s%s) ", o->name, o->alias ? " | " : "", o->alias ? o->alias : "");
    if (words)
        printf("words=\"%s\"", words);
    else if (o->kind == MR_VALUE_MODEL)
        printf("words=$names paths=default");
    else if (mr_option_names_files(o) || o->kind == MR_VALUE_FOLDER)
        printf("paths=%s", mr_option_names_files(o) ? "default" : "dirnames");
    puts(" ;;");
}

void mr_complete_bash(void) {
    printf("_moraine() {\n"
           "    local word=$2 before=$3 flags='' words='' paths='' operands='' names='");
    print_names();
    printf("'\n"
           "    [[ $before == = ]] && before=${COMP_WORDS[COMP_CWORD - 2]}\n"
           "    case ${COMP_WORDS[1]} in\n");
    for (const mr_command *command = mr_commands; command->name; command++) {
        printf("    %s) %sflags='", command->name, command->id & WITHOUT_OPERAND ? "" : "operands=$names ");
        for (const mr_option *o = mr_options; o < mr_options_end; o++)
            if (o->commands & command->id)
                printf(" %s", o->name);
        puts("' ;;");
    }
    printf("    esac\n"
           "    [[ $before == launch ]] && operands='" AGENTS "'\n"
           "    ((COMP_CWORD == 1)) && flags='--help --version --generate' operands='");
    for (const mr_command *command = mr_commands; command->name; command++)
        printf(" %s", command->name);
    printf("'\n"
           "    case $before in\n");
    for (const mr_option *o = mr_options; o < mr_options_end; o++)
        if (o->kind != MR_VALUE_FLAG)
            bash_value(o);
    printf("    --generate) words='man bash zsh fish' ;;\n"
           "    *)\n"
           "        if [[ $word == -* ]]; then words=$flags; else words=$operands; fi\n"
           "        ((COMP_CWORD > 1)) && paths=default\n"
           "        ;;\n"
           "    esac\n"
           "    [[ $paths ]] && compopt -o \"$paths\" 2>/dev/null\n"
           "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
           "}\n"
           "complete -F _moraine moraine\n");
}

/* ---- zsh ---- */

static void zsh_option(const mr_option *o, const char *name) {
    const char *words = mr_option_words(o);
    printf(" \\\n        \"%s%s[", name, o->kind != MR_VALUE_FLAG && name == o->name ? "=" : "");
    print_escaped(o->help, "`[]");
    putchar(']');
    if (words)
        printf(":%s:(%s)", o->value_name, words);
    else if (o->kind != MR_VALUE_FLAG)
        printf(":%s:%s", o->value_name,
               o->kind == MR_VALUE_MODEL    ? "_moraine_models"
               : mr_option_names_files(o)   ? "_files"
               : o->kind == MR_VALUE_FOLDER ? "_files -/"
                                            : " ");
    putchar('"');
}

void mr_complete_zsh(void) {
    printf("#compdef moraine\n\n"
           "local -a commands_here names=(");
    print_names();
    printf(")\n"
           "_moraine_models() { _alternative \"names:name:($names)\" 'files:file:_files' }\n\n"
           "if ((CURRENT == 2)); then\n"
           "    commands_here=(");
    for (const mr_command *command = mr_commands; command->name; command++) {
        printf("\n        \"%s:", command->name);
        print_escaped(command->summary, "`");
        putchar('"');
    }
    printf(")\n"
           "    _describe command commands_here\n"
           "    return\n"
           "fi\n"
           "shift words\n"
           "((CURRENT--))\n"
           "case $words[1] in\n");
    for (const mr_command *command = mr_commands; command->name; command++) {
        printf("%s)\n    _arguments -S%s", command->name,
               mr_command_takes_model(command)    ? " \"1:model:_moraine_models\""
               : command->id == MR_COMMAND_LAUNCH ? " \"1:agent:(" AGENTS ")\" \"2:model:_moraine_models\""
               : command->id & (MR_COMMAND_PULL | MR_COMMAND_RM) ? " \"1:name:($names)\""
                                                                 : "");
        for (const mr_option *o = mr_options; o < mr_options_end; o++) {
            if (o->commands & command->id)
                zsh_option(o, o->name);
            if (o->commands & command->id && o->alias)
                zsh_option(o, o->alias);
        }
        puts("\n    ;;");
    }
    puts("esac");
}

/* ---- fish ---- */

static void fish_start(unsigned commands) {
    printf("complete -c moraine -n '__fish_seen_subcommand_from");
    for (const mr_command *command = mr_commands; command->name; command++)
        if (commands & command->id)
            printf(" %s", command->name);
    putchar('\'');
}

static void fish_end(const char *description) {
    printf(" -d \"");
    print_escaped(description, "");
    puts("\"");
}

void mr_complete_fish(void) {
    for (const mr_command *command = mr_commands; command->name; command++) {
        printf("complete -c moraine -n __fish_use_subcommand -f -a %s", command->name);
        fish_end(command->summary);
    }
    fish_start(MR_COMMAND_LAUNCH);
    printf(" -a '" AGENTS "'");
    fish_end("an agent");
    const mr_catalog catalog = mr_catalog_builtin();
    for (size_t i = 0; i < catalog.count; i++) {
        fish_start(~(unsigned)WITHOUT_OPERAND);
        printf(" -a %s", catalog.releases[i].name);
        fish_end(catalog.releases[i].summary);
    }
    for (const mr_option *o = mr_options; o < mr_options_end; o++) {
        const char *words = mr_option_words(o);
        fish_start(o->commands);
        printf(" -l %s", o->name + 2);
        if (o->alias)
            printf(" -s %s", o->alias + 1);
        if (words)
            printf(" -x -a '%s'", words);
        else if (o->kind == MR_VALUE_FOLDER)
            printf(" -x -a '(__fish_complete_directories)'");
        else if (o->kind != MR_VALUE_FLAG)
            printf(mr_option_names_files(o) || o->kind == MR_VALUE_MODEL ? " -r" : " -x");
        fish_end(o->help);
    }
}
