/* Escapes text for printing. Text from a cluster was written by whoever could reach that cluster,
 * so it must not be able to send control sequences to the terminal. */
#pragma once

#include "common/base/status.h"
#include "common/base/text.h"

struct safe_text {
    char text[4 * STATUS_MESSAGE_BYTES];
};

/* The escaped text is returned by value, for use inside a format call. */
static inline struct safe_text safe(const char *text)
{
    struct safe_text escaped;
    text_escape(escaped.text, sizeof escaped.text, text);
    return escaped;
}
