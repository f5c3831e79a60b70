#include "client/run.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"

/* An entry for each call of run_note_finished(). The list takes no lock, so a fork cannot leave it
 * locked, and it lasts as long as the process. */
struct finished_trainer {
    uint64_t key;
    struct finished_trainer *next;
};

static struct finished_trainer *_Atomic finished_trainers;

static uint64_t hash_text(const char *text, uint64_t seed)
{
    return XXH3_64bits_withSeed(text, strlen(text), seed);
}

/* Returns an empty string for a variable that is not set. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value ? value : "";
}

static bool is_uuid(const char *text)
{
    return strlen(text) == 36 && text[8] == '-' && text[13] == '-' && text[18] == '-' &&
           text[23] == '-';
}

/* Returns a hash of something that is the same on all of torchrun's nodes and through its restarts,
 * and differs in its next run, or else 0. */
static uint64_t identify_torchrun(void)
{
    const char *max_restarts = variable("TORCHELASTIC_MAX_RESTARTS");
    if (!*max_restarts || strcmp(max_restarts, "0") == 0)
        return 0;
    /* An id that is not random is the default, "none", or one that the user may give every run. */
    const char *id = variable("TORCHELASTIC_RUN_ID");
    if (is_uuid(id))
        return hash_text(id, 0);
    /* Each node has a temporary folder of its own, which holds one for each attempt. */
    const char *error_file = variable("TORCHELASTIC_ERROR_FILE");
    const char *attempt = NULL;
    for (const char *at = strstr(error_file, "/attempt_"); at; at = strstr(at + 1, "/attempt_"))
        attempt = at;
    if (attempt && strcmp(variable("GROUP_WORLD_SIZE"), "1") == 0)
        return XXH3_64bits(error_file, (size_t)(attempt - error_file));
    const char *slurm_job = variable("SLURM_JOB_ID");
    const char *slurm_step = variable("SLURM_STEP_ID");
    if (*slurm_job && *slurm_step)
        return hash_text(slurm_step, hash_text(slurm_job, 0));
    return 0;
}

uint64_t run_identify(const char *job, uint32_t rank)
{
    const char *given = variable("STEPWELL_RUN_ID");
    uint64_t run = *given ? hash_text(given, 0) : identify_torchrun();
    if (run == 0)
        return 0;
    uint64_t key = hash_text(job, rank);
    uint64_t earlier = 0;
    for (const struct finished_trainer *entry = finished_trainers; entry; entry = entry->next)
        earlier += entry->key == key;
    return XXH3_64bits_withSeed(&earlier, sizeof earlier, run) | 1;
}

void run_note_finished(const char *job, uint32_t rank)
{
    struct finished_trainer *entry = malloc(sizeof *entry);
    if (!entry)
        return;
    *entry = (struct finished_trainer){hash_text(job, rank), finished_trainers};
    while (!atomic_compare_exchange_weak(&finished_trainers, &entry->next, entry))
        continue;
}
