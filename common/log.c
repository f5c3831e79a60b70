#include "common/log.h"

#include <stdio.h>
#include <time.h>

#include "common/text.h"

enum {
    LINE_BYTES = 2048
};

void log_line(const struct log *log, enum log_level level, const char *format, ...)
{
    if (!log->write)
        return;
    char line[LINE_BYTES];
    char escaped[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(line, sizeof line, format, arguments);
    va_end(arguments);
    text_escape(escaped, sizeof escaped, line);
    log->write(log->context, level, escaped);
}

void log_to_stderr(void *context, enum log_level level, const char *line)
{
    static const char *const levels[] = {"info", "warning", "error"};
    time_t now = time(NULL);
    struct tm utc;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%FT%TZ", gmtime_r(&now, &utc));
    fprintf(stderr, "%s %s %s: %s\n", stamp, levels[level], (const char *)context, line);
}
