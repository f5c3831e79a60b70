/* Formats text in fixed buffers. Text that does not fit is cut between characters, so that UTF-8
 * stays valid. */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

__attribute__((format(printf, 3, 0))) void text_vformat(char *text, size_t size, const char *format,
                                                        va_list arguments);
__attribute__((format(printf, 3, 4))) void text_format(char *text, size_t size, const char *format,
                                                       ...);
__attribute__((format(printf, 3, 4))) void text_append(char *text, size_t size, const char *format,
                                                       ...);

/* Appends "rank 3", "ranks 1, 2" or, past eight, "ranks 1, 2, ... and 40 more". */
void text_append_list(char *text, size_t size, const char *noun, const uint32_t *numbers,
                      size_t count);

bool text_is_utf8(const char *text);

/* Copies untrusted text so that it is safe for a terminal or a log line: control characters, and
 * bytes that are not UTF-8, become \xNN. */
void text_escape(char *escaped, size_t size, const char *text);

/* Parses 1, true, yes or on, or their opposites, in upper or lower case. Returns false for any
 * other text. */
bool text_to_switch(const char *text, bool *value);

/* Formats a size, such as "1.5 GiB". The text is returned by value, for use inside a format
 * call. */
struct byte_size {
    char text[24];
};
struct byte_size text_bytes(uint64_t bytes);
