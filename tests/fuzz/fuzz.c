#include "tests/fuzz/fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/text.h"

static const char *corpus; /* NULL when an input is being replayed */

struct input input_take(struct input *input, size_t size)
{
    struct input taken = {input->data, size < input->size ? size : input->size};
    input->data += taken.size;
    input->size -= taken.size;
    return taken;
}

uint64_t input_number(struct input *input, size_t size)
{
    struct input bytes = input_take(input, size);
    uint64_t number = 0;
    while (bytes.size > 0)
        number = number << 8 | bytes.data[--bytes.size];
    return number;
}

void ensure_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "ERROR: %s:%d: it is not so that %s\n", file, line, condition);
    abort();
}

void trace(const char *format, ...)
{
    if (corpus)
        return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

void seed_add(const void *head, size_t head_size, const void *tail, size_t tail_size)
{
    static unsigned count;
    if (!corpus)
        return;
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/seed-%u", corpus, count++);
    FILE *file = fopen(path, "we");
    ensure(file);
    ensure(fwrite(head, 1, head_size, file) == head_size);
    ensure(fwrite(tail, 1, tail_size, file) == tail_size);
    ensure(fclose(file) == 0);
}

void corpus_set_folder(const char *folder)
{
    corpus = folder;
}
