/* Logging. Lines go to a sink that the program, or the library's user, chooses. */
#pragma once

enum log_level {
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
};

struct log {
    /* Receives one line, already escaped and with no newline. If this is NULL, lines are
     * dropped. */
    void (*write)(void *context, enum log_level level, const char *line);
    void *context;
};

__attribute__((format(printf, 3, 4))) void log_line(const struct log *log, enum log_level level,
                                                    const char *format, ...);

const char *log_level_name(enum log_level level);

/* The current time, as RFC 3339 in UTC. It is returned by value, for use inside a format call. */
struct log_time {
    char text[32];
};
struct log_time log_time(void);

/* A sink that prefixes each line with the time, the level and `context`, which is a string such as
 * "shard 0". */
void log_to_stderr(void *context, enum log_level level, const char *line);
