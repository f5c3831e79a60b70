/* Shows the progress of long work on stderr: one line that is rewritten on a terminal, an
 * occasional line elsewhere, and nothing if the work is quick. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct progress_bar {
    char text[512];
    uint64_t started_ms;
    uint64_t due_ms;
    bool on_terminal;
    bool drawn;
};

void progress_bar_start(struct progress_bar *bar);

/* Sets what the next line will say. */
__attribute__((format(printf, 2, 3))) void progress_bar_say(struct progress_bar *bar,
                                                            const char *format, ...);

/* Prints a line if one is due. */
void progress_bar_tick(struct progress_bar *bar);

/* Erases the line from the terminal. Call this before printing anything else. The next tick that is
 * due draws the line again. */
void progress_bar_clear(struct progress_bar *bar);
