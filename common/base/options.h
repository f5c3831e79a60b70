/* Parses command lines, from a table in which each flag is declared once.
 *
 * A flag takes its value from the command line (`--name value` or `--name=value`; the last one
 * wins), or else from its environment variable unless that is empty (--owner-pid has
 * STEPWELL_OWNER_PID), or else from its default. With none of the three, its field is left as it
 * was. */
#pragma once

#include <stddef.h>
#include <stdio.h>

#include "common/base/status.h"

/* Each kind is listed with the type of the field that it fills. Text points into argv or the
 * environment. */
enum flag_kind {
    FLAG_SWITCH,         /* bool; takes a value only after "=" */
    FLAG_TEXT,           /* const char * */
    FLAG_ADDRESS,        /* const char *: a HOST:PORT to dial */
    FLAG_LISTEN_ADDRESS, /* const char *: a HOST:PORT whose port may be 0 */
    FLAG_NUMBER,         /* uint32_t */
    FLAG_SECONDS,        /* uint64_t, in milliseconds */
};

struct flag {
    const char *name; /* without its dashes */
    enum flag_kind kind;
    size_t offset;            /* of its field */
    const char *placeholder;  /* for its value in the help, such as "HOST:PORT" */
    const char *default_text; /* as a user would write it; may be NULL */
    const char *help;
    double least; /* the range of a number, or of seconds */
    double most;
    bool no_variable; /* for what should be asked for each time, such as --force */
};

struct usage {
    const char *program; /* such as "stepwell local" */
    const char *summary;
    const char *operands;     /* what follows the flags, such as "COMMAND..."; NULL if nothing */
    const struct flag *flags; /* ends with a flag that has no name */
};

/* Fills the struct at `values` from `argv`, which starts with the program's name. Returns the index
 * of the first operand (argc if there is none), or 0 on failure. For --help and --version it prints
 * the answer and exits, so a library must not call it. */
int options_parse(const struct usage *usage, int argc, char **argv, void *values,
                  struct status *status);

void options_print_help(const struct usage *usage, FILE *stream);
