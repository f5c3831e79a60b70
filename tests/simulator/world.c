#include "tests/simulator/world.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/text.h"

struct world world;

void trace_line(const char *who, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("%6" PRIu64 " %-10s ", world.now_ms - START_MS, who);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void report_violation(const char *format, ...)
{
    if (*world.violation)
        return;
    va_list arguments;
    va_start(arguments, format);
    text_vformat(world.violation, sizeof world.violation, format, arguments);
    va_end(arguments);
    trace("VIOLATION", "%s", world.violation);
}

/* The linker sends the cores' calls of these two functions here. An internal error is then a
 * violation at its cause, whether it goes on to be logged, sent, returned or dropped. */
__typeof__(status_set) __real_status_set, __wrap_status_set;
__typeof__(status_set_invariant) __real_status_set_invariant, __wrap_status_set_invariant;

void __wrap_status_set(struct status *status, enum code code, const char *format, ...)
{
    char message[STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(message, sizeof message, format, arguments);
    va_end(arguments);
    __real_status_set(status, code, "%s", message);
    require(code != CODE_INTERNAL, "an internal error: %s", message);
}

void __wrap_status_set_invariant(struct status *status, const char *invariant)
{
    __real_status_set_invariant(status, invariant);
    report_violation("%s", status->message);
}

static void write_line(void *process, enum log_level level, const char *line)
{
    (void)level;
    trace_line(((struct process *)process)->name, "logs: %s", line);
}

struct log process_log(struct process *process)
{
    return (struct log){world.tracing ? write_line : NULL, process};
}

void world_add_process(struct process *process, const char *kind, size_t number)
{
    *stpcpy(process->name, kind) = (char)('0' + number);
    process->index = world.process_count;
    process->wake_ms = NEVER;
    world.processes[world.process_count++] = process;
}
