#include "server/tuning_log.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

FILE *tuning_log_open(const char *path, struct status *status)
{
    FILE *file = fopen(path, "ae");
    if (file && ftell(file) <= 0)
        fputs("job,step,early_weights,early_push,fusion_kib,fusion_wait_ms,step_ms,outcome\n",
              file);
    if (file && fflush(file) == 0)
        return file;
    status_set(status, CODE_INVALID,
               "cannot write --tuning-log %s: %s; name a file in a folder that you may write to",
               path, strerror(errno));
    if (file)
        fclose(file);
    return NULL;
}

bool tuning_log_write(FILE *file, const struct tuning_trial *trial)
{
    /* The job's name is quoted, and a quote within it is doubled. */
    fputc('"', file);
    for (const char *letter = trial->job; *letter; letter++) {
        if (*letter == '"')
            fputc('"', file);
        fputc(*letter, file);
    }
    const struct tuning *tuning = &trial->tuning;
    fprintf(file, "\",%" PRIu64 ",%d,%d,%u,%u,%.2f,%s\n", trial->step, tuning->early_weights,
            tuning->early_push, tuning->fusion_bytes >> 10, tuning->fusion_wait_ms, trial->step_ms,
            trial->kept ? "kept" : "tried");
    return fflush(file) == 0;
}
