/* The simulated machine, as the variables in standin.h describe it, and how misuse is reported. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    MOST_GPUS = 8
};

struct settings {
    int driver_version; /* 0 if there is none */
    int gpu_count;      /* of those visible */
    /* The place in the machine of each visible GPU. Processes agree on this, not on ordinals. */
    int slots[MOST_GPUS];
    uint64_t memory_bytes;
    bool no_vmm;
    bool no_peers;
    bool no_sharing;
    bool no_keys;
    char wrong_bit[64];
};

extern struct settings settings;

void settings_read(void);

/* Counts a use of `call`, and says whether STANDIN_FAIL names it. If so, and if it also gives an
 * error, that replaces `*error`. */
bool settings_fail(const char *call, int *error);

/* For what a GPU would get silently wrong, or die of. Nothing may recover from that and pass. */
__attribute__((format(printf, 1, 2))) _Noreturn void misuse(const char *format, ...);
