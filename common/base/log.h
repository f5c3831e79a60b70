/* Log lines go to a sink that the program or the library's user chooses. */
#pragma once

enum log_level {
    LOG_INFO,
    LOG_WARNING,
    LOG_ERROR,
};

struct log {
    /* Gets one line, already escaped, with no newline. NULL drops it. */
    void (*write)(void *context, enum log_level level, const char *line);
    void *context;
};

__attribute__((format(printf, 3, 4))) void log_line(const struct log *log, enum log_level level,
                                                    const char *format, ...);

const char *log_level_name(enum log_level level);

/* Now, as RFC 3339 in UTC. Returned by value, for use inside a format call. */
struct log_time {
    char text[32];
};
struct log_time log_time(void);

/* A sink that stamps each line with the time and with `context`, a string such as "shard 0". */
void log_to_stderr(void *context, enum log_level level, const char *line);
