#include "common/base/options.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/address.h"
#include "common/base/text.h"

enum {
    MAX_FLAGS = 64,
    NAME_BYTES = 64,
    SHOWN_BYTES = 128,
    HELP_INDENT = 6,
    HELP_COLUMNS = 80,
};

struct variable_name {
    char name[NAME_BYTES];
};

static struct variable_name variable_of(const struct flag *flag)
{
    struct variable_name variable;
    text_format(variable.name, sizeof variable.name, "STEPWELL_%s", flag->name);
    for (char *letter = variable.name; *letter; letter++)
        *letter = (char)(*letter == '-' ? '_' : toupper((unsigned char)*letter));
    return variable;
}

/* ---- Values */

/* Parses a number within the flag's range. It may hold only `characters`, since strtod() alone
 * would also take spaces, signs, hexadecimal and "nan". */
static bool read_decimal(const struct flag *flag, const char *text, const char *characters,
                         double *value)
{
    char *end;
    *value = strtod(text, &end);
    bool plain = end != text && !*end && !text[strspn(text, characters)];
    return plain && *value >= flag->least && *value <= flag->most;
}

static bool parse_value(const struct flag *flag, const char *text, void *field,
                        struct status *status)
{
    char shown[SHOWN_BYTES];
    text_escape(shown, sizeof shown, text);
    struct address address;
    double number;
    switch (flag->kind) {
    case FLAG_SWITCH:
        if (!text_to_switch(text, field))
            return fail(status, CODE_INVALID, "\"%s\" will not do; give true or false", shown);
        return true;
    case FLAG_NUMBER:
        if (!read_decimal(flag, text, "0123456789", &number))
            return fail(status, CODE_INVALID,
                        "\"%s\" will not do; give a whole number from %.0f to %.0f", shown,
                        flag->least, flag->most);
        *(uint32_t *)field = (uint32_t)number;
        return true;
    case FLAG_SECONDS:
        if (!read_decimal(flag, text, "0123456789.", &number))
            return fail(status, CODE_INVALID,
                        "\"%s\" will not do; give a number of seconds from %g to %g", shown,
                        flag->least, flag->most);
        *(uint64_t *)field = (uint64_t)(number * 1000 + 0.5);
        return true;
    case FLAG_ADDRESS:
        if (!address_check(text, status))
            return false;
        break;
    case FLAG_LISTEN_ADDRESS:
        if (!address_parse(text, &address, status))
            return false;
        break;
    case FLAG_TEXT:
        if (!text_is_utf8(text))
            return fail(status, CODE_INVALID, "\"%s\" will not do; give UTF-8 text", shown);
        break;
    }
    *(const char **)field = text;
    return true;
}

/* Fills a flag's field from `given`, which is the command line's value or NULL, or else from its
 * variable or its default. A variable that the command line overrides is not even checked. */
static bool resolve_flag(const struct flag *flag, const char *given, void *values,
                         struct status *status)
{
    void *field = (char *)values + flag->offset;
    if (given) {
        if (!parse_value(flag, given, field, status))
            return fail(status, CODE_INVALID, "--%s: %s", flag->name, status->message);
        return true;
    }
    struct variable_name variable = variable_of(flag);
    const char *inherited = flag->no_variable ? NULL : getenv(variable.name);
    if (inherited && inherited[0]) {
        if (!parse_value(flag, inherited, field, status))
            return fail(status, CODE_INVALID, "%s: %s", variable.name, status->message);
        return true;
    }
    if (flag->default_text)
        return parse_value(flag, flag->default_text, field, status);
    return true;
}

/* ---- Help */

static void print_wrapped(FILE *stream, int indent, const char *text)
{
    while (*text) {
        int length = (int)strnlen(text, (size_t)(HELP_COLUMNS - indent));
        while (text[length] && text[length] != ' ' && memchr(text, ' ', (size_t)length))
            length--;
        fprintf(stream, "%*s%.*s\n", indent, "", length, text);
        text += length + (text[length] == ' ');
    }
}

static void print_flag(const struct flag *flag, FILE *stream)
{
    fprintf(stream, "  --%s", flag->name);
    if (flag->placeholder)
        fprintf(stream, " %s", flag->placeholder);
    if (!flag->no_variable)
        fprintf(stream, "  [%s]", variable_of(flag).name);
    if (flag->default_text)
        fprintf(stream, "  (default: %s)", flag->default_text);
    fputc('\n', stream);
    print_wrapped(stream, HELP_INDENT, flag->help);
}

void options_print_help(const struct usage *usage, FILE *stream)
{
    fprintf(stream, "Usage: %s [FLAG]...", usage->program);
    if (usage->operands)
        fprintf(stream, " -- %s", usage->operands);
    fputs("\n\n", stream);
    print_wrapped(stream, 0, usage->summary);
    fputs("\nFlags, each with the variable that can stand in for it:\n", stream);
    for (const struct flag *flag = usage->flags; flag->name; flag++)
        print_flag(flag, stream);
    fputs("  --help\n  --version\n", stream);
}

static void exit_if_help_or_version(const struct usage *usage, const char *argument)
{
    if (strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0)
        options_print_help(usage, stdout);
    else if (strcmp(argument, "--version") == 0)
        printf("%.*s " STEPWELL_VERSION "\n", (int)strcspn(usage->program, " "), usage->program);
    else
        return;
    exit(EXIT_SUCCESS);
}

/* ---- The command line */

static bool is_long_flag(const char *argument)
{
    return strncmp(argument, "--", 2) == 0;
}

static const struct flag *find_flag(const struct usage *usage, const char *argument)
{
    if (!is_long_flag(argument))
        return NULL;
    const char *name = argument + 2;
    size_t length = strcspn(name, "=");
    for (const struct flag *flag = usage->flags; flag->name; flag++)
        if (strncmp(flag->name, name, length) == 0 && !flag->name[length])
            return flag;
    return NULL;
}

static bool refuse_argument(const struct usage *usage, const char *argument, struct status *status)
{
    char shown[SHOWN_BYTES];
    text_escape(shown, sizeof shown, argument);
    return fail(status, CODE_INVALID, "\"%s\" is not a flag; `%s --help` lists them", shown,
                usage->program);
}

/* Notes the value of the flag at `argv[*next]` in `given`, and moves past both. */
static bool take_flag(const struct usage *usage, int argc, char **argv, int *next,
                      const char **given, struct status *status)
{
    const char *argument = argv[(*next)++];
    exit_if_help_or_version(usage, argument);
    const struct flag *flag = find_flag(usage, argument);
    if (!flag)
        return refuse_argument(usage, argument, status);
    const char *equals = strchr(argument, '=');
    const char *value = "";
    if (equals)
        value = equals + 1;
    else if (flag->kind == FLAG_SWITCH)
        value = "true";
    else if (*next < argc && !is_long_flag(argv[*next]))
        value = argv[(*next)++];
    if (!value[0] && flag->kind != FLAG_SWITCH)
        return fail(status, CODE_INVALID, "--%s needs a value; write --%s %s", flag->name,
                    flag->name, flag->placeholder);
    given[flag - usage->flags] = value;
    return true;
}

int options_parse(const struct usage *usage, int argc, char **argv, void *values,
                  struct status *status)
{
    size_t count = 0;
    while (usage->flags[count].name)
        count++;
    assert(count <= MAX_FLAGS);

    const char *given[MAX_FLAGS] = {0};
    int next = 1;
    while (next < argc && argv[next][0] == '-') {
        if (strcmp(argv[next], "--") == 0) {
            next++;
            break;
        }
        if (!take_flag(usage, argc, argv, &next, given, status))
            return 0;
    }
    if (next < argc && !usage->operands)
        return refuse_argument(usage, argv[next], status);
    for (size_t i = 0; i < count; i++)
        if (!resolve_flag(&usage->flags[i], given[i], values, status))
            return 0;
    return next;
}
