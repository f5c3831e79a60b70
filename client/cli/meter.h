/* Shows on stderr how far long work is: one rewritten line on a terminal, an occasional line
 * elsewhere, and nothing if the work is quick. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct meter {
    char text[512];
    uint64_t started_ms;
    uint64_t due_ms;
    bool on_terminal;
    bool drawn;
};

void meter_start(struct meter *meter);

/* Sets what the next line will say. */
__attribute__((format(printf, 2, 3))) void meter_say(struct meter *meter, const char *format, ...);

/* Prints a line if one is due. */
void meter_tick(struct meter *meter);

/* Before anything else is printed. The meter can go on afterwards. */
void meter_clear(struct meter *meter);
