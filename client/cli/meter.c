#include "client/cli/meter.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include <sys/ioctl.h>

#include "common/system.h"
#include "common/text.h"

#define ERASE_LINE "\r\033[K"

enum {
    QUICK_MS = 2000,
    TERMINAL_EVERY_MS = 200,
    LOG_EVERY_MS = 10000,
    USUAL_COLUMNS = 80,
};

void meter_start(struct meter *meter)
{
    uint64_t now_ms = system_now_ms();
    *meter = (struct meter){
        .started_ms = now_ms, .due_ms = now_ms + QUICK_MS, .on_terminal = isatty(STDERR_FILENO)};
}

void meter_say(struct meter *meter, const char *format, ...)
{
    char text[sizeof meter->text];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(meter->text, sizeof meter->text, text);
}

static size_t terminal_columns(void)
{
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col
                                                                       : USUAL_COLUMNS;
}

void meter_tick(struct meter *meter)
{
    uint64_t now_ms = system_now_ms();
    if (now_ms < meter->due_ms)
        return;
    meter->due_ms = now_ms + (meter->on_terminal ? TERMINAL_EVERY_MS : LOG_EVERY_MS);
    char line[sizeof meter->text + 32];
    /* A line that wrapped could not be rewritten. */
    size_t room = meter->on_terminal ? terminal_columns() : sizeof line;
    text_format(line, room < sizeof line ? room : sizeof line, "[%" PRIu64 " s] %s",
                (now_ms - meter->started_ms) / 1000, meter->text);
    if (meter->on_terminal)
        fprintf(stderr, ERASE_LINE "%s", line);
    else
        fprintf(stderr, "%s\n", line);
    meter->drawn = meter->on_terminal;
}

void meter_clear(struct meter *meter)
{
    if (meter->drawn)
        fputs(ERASE_LINE, stderr);
    meter->drawn = false;
}
