/* The `stepwell` program: finds the command, reads its flags, runs it, and reports its error. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/command.h"
#include "client/cli/safe.h"
#include "common/base/system.h"

static const struct command CHECKPOINT = {
    .name = "checkpoint",
    .brief = "Save, list, verify, restore or delete checkpoints",
    .usage.program = "stepwell checkpoint",
    .commands = (const struct command *const[]){&COMMAND_SAVE, &COMMAND_LIST, &COMMAND_VERIFY,
                                                &COMMAND_RESTORE, &COMMAND_DELETE_CHECKPOINT, NULL},
};

static const struct command STEPWELL = {
    .usage.program = "stepwell",
    .commands =
        (const struct command *const[]){&COMMAND_LOCAL, &COMMAND_STATUS, &COMMAND_TOP, &CHECKPOINT,
                                        &COMMAND_EXPORT, &COMMAND_DELETE, NULL},
};

static void print_commands(const struct command *group, FILE *stream)
{
    fprintf(stream, "Usage: %s COMMAND [FLAG]...\n\nCommands:\n", group->usage.program);
    for (const struct command *const *command = group->commands; *command; command++)
        fprintf(stream, "  %-12s%s\n", (*command)->name, (*command)->brief);
    fprintf(stream, "\n`%s COMMAND --help` lists a command's flags.\n", group->usage.program);
}

/* Parses a command's flags and runs it. `argv` starts with the command's name. */
static int run_command(const struct command *command, int argc, char **argv, struct status *status)
{
    struct arguments arguments = {0};
    int first_operand = options_parse(&command->usage, argc, argv, &arguments, status);
    if (!first_operand)
        return EXIT_USAGE;
    arguments.operands = argv + first_operand;
    return command->run(&arguments, status);
}

static int dispatch(const struct command *group, int argc, char **argv, struct status *status)
{
    if (group->run)
        return run_command(group, argc, argv, status);
    if (argc < 2) {
        print_commands(group, stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_commands(group, stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        puts("stepwell " STEPWELL_VERSION);
        return EXIT_SUCCESS;
    }
    for (const struct command *const *command = group->commands; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return dispatch(*command, argc - 1, argv + 1, status);
    status_set(status, CODE_INVALID, "\"%.64s\" is not a command; `%s --help` lists them", name,
               group->usage.program);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    system_use_one_heap();
    struct status status = {CODE_OK};
    int exit_status = dispatch(&STEPWELL, argc, argv, &status);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        status_set(&status, CODE_UNAVAILABLE, "cannot write the output: %s", strerror(errno));
        exit_status = EXIT_FAILURE;
    }
    if (status.code != CODE_OK)
        fprintf(stderr, "stepwell: %s\n", safe(status.message).text);
    return exit_status;
}
