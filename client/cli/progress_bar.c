#include "client/cli/progress_bar.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include <sys/ioctl.h>

#include "common/base/system.h"
#include "common/base/text.h"

#define ERASE_LINE "\r\033[K"

enum {
    FIRST_LINE_AFTER_MS = 2000,
    TERMINAL_EVERY_MS = 200,
    LOG_EVERY_MS = 10000,
    DEFAULT_COLUMNS = 80,
};

void progress_bar_start(struct progress_bar *bar)
{
    uint64_t now_ms = system_now_ms();
    *bar = (struct progress_bar){.started_ms = now_ms,
                                 .due_ms = now_ms + FIRST_LINE_AFTER_MS,
                                 .on_terminal = isatty(STDERR_FILENO)};
}

void progress_bar_say(struct progress_bar *bar, const char *format, ...)
{
    char text[sizeof bar->text];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    text_escape(bar->text, sizeof bar->text, text);
}

static size_t terminal_columns(void)
{
    struct winsize size;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0)
        return DEFAULT_COLUMNS;
    return size.ws_col;
}

void progress_bar_tick(struct progress_bar *bar)
{
    uint64_t now_ms = system_now_ms();
    if (now_ms < bar->due_ms)
        return;
    bar->due_ms = now_ms + (bar->on_terminal ? TERMINAL_EVERY_MS : LOG_EVERY_MS);
    char line[sizeof bar->text + 32];
    /* A line that wrapped could not be rewritten. */
    size_t room = bar->on_terminal ? terminal_columns() : sizeof line;
    text_format(line, room < sizeof line ? room : sizeof line, "[%" PRIu64 " s] %s",
                (now_ms - bar->started_ms) / 1000, bar->text);
    if (bar->on_terminal)
        fprintf(stderr, ERASE_LINE "%s", line);
    else
        fprintf(stderr, "%s\n", line);
    bar->drawn = bar->on_terminal;
}

void progress_bar_clear(struct progress_bar *bar)
{
    if (bar->drawn)
        fputs(ERASE_LINE, stderr);
    bar->drawn = false;
}
