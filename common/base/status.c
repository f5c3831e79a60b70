#include "common/base/status.h"

#include <stdarg.h>
#include <string.h>

#include "common/base/text.h"

void status_set(struct status *status, enum code code, const char *format, ...)
{
    char message[STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(message, sizeof message, format, arguments);
    va_end(arguments);
    status->code = code;
    memcpy(status->message, message, strlen(message) + 1);
}

void status_set_memory(struct status *status)
{
    status_set(status, CODE_EXHAUSTED, "out of memory; free some, or raise the process's limit");
}

void status_set_invariant(struct status *status, const char *invariant)
{
    status_set(status, CODE_INTERNAL,
               "internal error: the invariant \"%s\" is broken; this is a bug in Stepwell, so "
               "please report it",
               invariant);
}
