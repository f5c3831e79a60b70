/* What the libFuzzer targets share. Each target defines the two functions at the end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What is left of a run's input. Past its end, everything reads as zero. */
struct input {
    const uint8_t *data;
    size_t size;
};

/* Takes up to `size` bytes. */
struct input input_take(struct input *input, size_t size);

/* Takes a little-endian number of up to 8 bytes. */
uint64_t input_number(struct input *input, size_t size);

static inline uint8_t input_byte(struct input *input)
{
    return (uint8_t)input_number(input, 1);
}

#define COUNT(array) (sizeof(array) / sizeof(__typeof__(*(array))))
#define input_choice(input, array) ((array)[input_byte(input) % COUNT(array)])

/* Aborts unless the condition is true, in every build. libFuzzer then keeps the input. */
#define ensure(condition) ((condition) ? (void)0 : ensure_failed(#condition, __FILE__, __LINE__))
_Noreturn void ensure_failed(const char *condition, const char *file, int line);

/* Prints a line if one input is being replayed, and otherwise nothing. */
__attribute__((format(printf, 1, 2))) void trace(const char *format, ...);

/* Names the folder that seeds are written to, which also turns the trace off. The string must last.
 */
void corpus_set_folder(const char *folder);

/* Adds `head` followed by `tail` to the corpus. */
void seed_add(const void *head, size_t head_size, const void *tail, size_t tail_size);

/* Sets up whatever the target's runs share, and adds its seeds with seed_add(). */
void target_prepare(void);
void target_run(struct input input);
