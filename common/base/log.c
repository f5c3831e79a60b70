#include "common/base/log.h"

#include <stdio.h>
#include <time.h>

#include "common/base/text.h"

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

const char *log_level_name(enum log_level level)
{
    static const char *const names[] = {"info", "warning", "error"};
    return names[level];
}

struct log_time log_time(void)
{
    time_t now = time(NULL);
    struct tm utc;
    struct log_time formatted;
    strftime(formatted.text, sizeof formatted.text, "%FT%TZ", gmtime_r(&now, &utc));
    return formatted;
}

void log_to_stderr(void *context, enum log_level level, const char *line)
{
    fprintf(stderr, "%s %s %s: %s\n", log_time().text, log_level_name(level), (const char *)context,
            line);
}
