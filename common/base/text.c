#include "common/base/text.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_LISTED = 8
};

/* Returns the length of the character at `text`, or 0 if it is not well-formed UTF-8. */
static size_t character_bytes(const char *text)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = 2 + (size_t)(bytes[0] >= 0xe0) + (size_t)(bytes[0] >= 0xf0);
    uint32_t point = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return point < least[length] || point > 0x10ffff || surrogate ? 0 : length;
}

void text_vformat(char *text, size_t size, const char *format, va_list arguments)
{
    int length = vsnprintf(text, size, format, arguments);
    if (length < 0 || (size_t)length < size || size < 2)
        return;
    /* The text was cut short. Drop its last character if only a part of that is left. */
    size_t last = size - 2;
    while (last > 0 && (text[last] & 0xc0) == 0x80)
        last--;
    if (character_bytes(text + last) == 0)
        text[last] = '\0';
}

void text_format(char *text, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, size, format, arguments);
    va_end(arguments);
}

void text_append(char *text, size_t size, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text + used, size - used, format, arguments);
    va_end(arguments);
}

void text_append_list(char *text, size_t size, const char *noun, const uint32_t *numbers,
                      size_t count)
{
    text_append(text, size, "%s%s", noun, count == 1 ? "" : "s");
    for (size_t i = 0; i < count && i < MAX_LISTED; i++)
        text_append(text, size, "%s %u", i ? "," : "", numbers[i]);
    if (count > MAX_LISTED)
        text_append(text, size, " and %zu more", count - MAX_LISTED);
}

bool text_is_utf8(const char *text)
{
    for (size_t length; *text; text += length) {
        length = character_bytes(text);
        if (length == 0)
            return false;
    }
    return true;
}

static bool is_control(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    return bytes[0] < 0x20 || bytes[0] == 0x7f || (bytes[0] == 0xc2 && bytes[1] < 0xa0);
}

void text_escape(char *escaped, size_t size, const char *text)
{
    size_t used = 0;
    while (*text && used + sizeof "\\xNN" <= size) {
        size_t length = character_bytes(text);
        if (length == 0 || is_control(text)) {
            used += (size_t)snprintf(escaped + used, size - used, "\\x%02x", *text++ & 0xff);
        } else {
            memcpy(escaped + used, text, length);
            used += length;
            text += length;
        }
    }
    escaped[used] = '\0';
}

bool text_to_switch(const char *text, bool *value)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *value = i % 2;
            return true;
        }
    }
    return false;
}

struct byte_size text_bytes(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; bytes >= 1024; bytes /= 1024, unit++)
        value /= 1024;
    struct byte_size size;
    text_format(size.text, sizeof size.text, "%.*f %s", unit > 0, value, units[unit]);
    return size;
}
