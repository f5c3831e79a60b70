/* Runs seeds of the simulator, or replays one with a trace. */
#include <errno.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/system.h"
#include "common/base/text.h"
#include "tests/simulator/simulation.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

enum {
    MAX_FAILURES = 20,
    /* With this many seeds, an event that never happened shows that the simulator has gone blind.
     */
    COVERING_SEEDS = 2000,
};

/* What a crash prints. It is formatted beforehand, since a signal handler cannot do that. */
static char seed_notice[64];

static void print_seed(void)
{
    if (write(STDERR_FILENO, seed_notice, strlen(seed_notice)) < 0)
        _exit(1);
}

static void on_fatal_signal(int number)
{
    print_seed();
    raise(number);
}

static void print_seed_on_crash(void)
{
    struct sigaction action = {.sa_handler = on_fatal_signal, .sa_flags = (int)SA_RESETHAND};
    sigaction(SIGTERM, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGABRT, &action, NULL);
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_set_death_callback(print_seed);
#else
    sigaction(SIGSEGV, &action, NULL);
#endif
}

static bool run_seed(uint64_t seed, bool tracing)
{
    text_format(seed_notice, sizeof seed_notice, "ended during seed %" PRIu64 "\n", seed);
    simulation_begin(seed, tracing);
    if (simulation_run())
        return true;
    printf("seed %" PRIu64 ": %s\n", seed, world.violation);
    return false;
}

static bool run_seeds(uint64_t first, uint64_t count)
{
    uint64_t began_ms = system_now_ms();
    uint64_t events[EVENTS] = {0};
    uint64_t failures = 0;
    uint64_t done = 0;
    for (; done < count && failures < MAX_FAILURES; done++) {
        failures += !run_seed(first + done, false);
        for (size_t i = 0; i < EVENTS; i++)
            events[i] += world.events[i];
    }
    bool covered = true;
    for (size_t i = 0; failures == 0 && i < EVENTS; i++) {
        printf("%12" PRIu64 " %s\n", events[i], EVENT_NAMES[i]);
        covered &= events[i] > 0 || count < COVERING_SEEDS;
    }
    printf("%" PRIu64 " of %" PRIu64 " seeds failed, in %.1f s\n", failures, done,
           (double)(system_now_ms() - began_ms) / 1000);
    if (failures > 0)
        puts("Replay one with: simulate --seed N --trace");
    if (!covered)
        puts("Some of these never happened, so the seeds do not test what they should");
    return failures == 0 && covered;
}

static bool read_number(const char *text, uint64_t *number)
{
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end && errno == 0;
}

int main(int count, char **arguments)
{
    uint64_t first;
    uint64_t seeds;
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Each seed frees all that it took, which the next would otherwise fault in again. */
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
    print_seed_on_crash();
    bool numbered = count >= 3 && read_number(arguments[2], &first);
    bool tracing = count == 4 && strcmp(arguments[3], "--trace") == 0;
    if (numbered && strcmp(arguments[1], "--seed") == 0 && (count == 3 || tracing))
        return !run_seed(first, tracing);
    if (numbered && strcmp(arguments[1], "--seeds") == 0 && count == 4 &&
        read_number(arguments[3], &seeds))
        return !run_seeds(first, seeds);
    fputs("Usage: simulate --seeds FIRST COUNT\n       simulate --seed N [--trace]\n", stderr);
    return 2;
}
