#include "client/config.h"

#include <stdlib.h>
#include <string.h>

#include "client/run.h"
#include "common/base/address.h"
#include "common/base/text.h"
#include "common/wire/frame.h"

#define DEFAULT_TIMEOUT_MS UINT64_C(1800000)

/* Returns the caller's value, or else the variable's, or NULL. An empty value counts as none. */
static const char *setting(const char *given, const char *variable)
{
    const char *value = given && *given ? given : getenv(variable);
    return value && *value ? value : NULL;
}

static bool read_count(const char *variable, const char *text, uint32_t *count,
                       struct status *status)
{
    if (strlen(text) > 9 || text[strspn(text, "0123456789")])
        return fail(status, CODE_INVALID, "%s is '%s'; make it a whole number", variable, text);
    *count = (uint32_t)strtoul(text, NULL, 10);
    return true;
}

/* Returns whether srun started this process. A batch script and salloc's shell have SLURM_PROCID
 * and SLURM_NTASKS too, though they run once: as task 0, with no step id or one of Slurm's special
 * ids, which are above 0xfffffff0. */
static bool is_slurm_task(void)
{
    const char *step = setting(getenv("SLURM_STEP_ID"), "SLURM_STEPID");
    if (step)
        return strtoull(step, NULL, 10) <= UINT32_C(0xfffffff0);
    const char *task = setting(NULL, "SLURM_PROCID");
    return setting(NULL, "SLURM_STEP_NUM_TASKS") || (task && strcmp(task, "0") != 0);
}

/* The variables that launchers set. The innermost launcher comes first, since srun may start
 * mpirun's daemons, and either may start torchrun. */
static const struct launcher_variables {
    const char *rank;
    const char *world_size;
    bool (*has_started_this)(void); /* NULL if the variables alone show that */
} LAUNCHERS[] = {
    {"RANK", "WORLD_SIZE", NULL},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", NULL},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", NULL},
    {"PMI_RANK", "PMI_SIZE", NULL},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", is_slurm_task},
    {"SLURM_PROCID", "SLURM_NTASKS", is_slurm_task},
};

/* Fails if a launcher has named a rank but no world size, as that rank would then train alone. */
static bool check_no_rank_without_size(struct status *status)
{
    static const char *const variables[] = {
        "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK",
        "PALS_RANKID",          "SLURM_PROCID"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *rank = setting(NULL, variables[i]);
        if (rank && strcmp(rank, "0") != 0)
            return fail(status, CODE_INVALID,
                        "%s is set, but nothing says how many ranks there are; set RANK and "
                        "WORLD_SIZE",
                        variables[i]);
    }
    return true;
}

static bool resolve_rank(struct config *config, const stepwell_options *options,
                         struct status *status)
{
    config->rank = options->rank;
    config->world_size = options->world_size;
    config->world_size_variable = NULL;
    if (options->world_size > 0)
        return true;
    if (options->rank > 0)
        return fail(status, CODE_INVALID, "a rank was given with no world size; give both");
    bool has_rank = setting(NULL, "RANK") != NULL;
    bool has_world_size = setting(NULL, "WORLD_SIZE") != NULL;
    if (has_rank != has_world_size) {
        return fail(status, CODE_INVALID, "%s is set but %s is not; set both, or neither",
                    has_rank ? "RANK" : "WORLD_SIZE", has_rank ? "WORLD_SIZE" : "RANK");
    }
    for (size_t i = 0; i < sizeof LAUNCHERS / sizeof *LAUNCHERS; i++) {
        const struct launcher_variables *launcher = &LAUNCHERS[i];
        const char *rank = setting(NULL, launcher->rank);
        const char *world_size = setting(NULL, launcher->world_size);
        if (!rank || !world_size || (launcher->has_started_this && !launcher->has_started_this()))
            continue;
        config->world_size_variable = launcher->world_size;
        if (!read_count(launcher->rank, rank, &config->rank, status))
            return false;
        return read_count(launcher->world_size, world_size, &config->world_size, status);
    }
    config->world_size = 1;
    return check_no_rank_without_size(status);
}

static bool resolve_address(struct config *config, const char *given, struct status *status)
{
    const char *address = setting(given, "STEPWELL_ADDRESS");
    if (!address && config->world_size > 1) {
        status_set(status, CODE_INVALID,
                   "%u trainers need a cluster to share; give an address or set STEPWELL_ADDRESS, "
                   "as `stepwell local -- COMMAND` does",
                   config->world_size);
        if (config->world_size_variable)
            text_append(status->message, sizeof status->message,
                        ". That number is from %s: for a process that trains by itself, give rank "
                        "0 and a world size of 1",
                        config->world_size_variable);
        return false;
    }
    if (address && !address_check(address, status))
        return false;
    text_format(config->address, sizeof config->address, "%s", address ? address : "");
    const char *storage = address ? NULL : setting(NULL, "STEPWELL_CHECKPOINT_STORAGE");
    text_format(config->private_storage, sizeof config->private_storage, "%s",
                storage ? storage : "");
    return true;
}

static bool resolve_job(struct config *config, const char *given, struct status *status)
{
    const char *job = setting(given, "STEPWELL_JOB");
    if (job && !name_check("job", job, MAX_JOB_NAME_BYTES, status))
        return false;
    text_format(config->job, sizeof config->job, "%s", job ? job : "default");
    config->anonymous = !job;
    return true;
}

static bool resolve_resume(struct config *config, stepwell_resume given, struct status *status)
{
    const char *text = given == STEPWELL_RESUME_DEFAULT ? setting(NULL, "STEPWELL_RESUME") : NULL;
    config->resume =
        given == STEPWELL_RESUME_DEFAULT ? config->min_trainers > 0 : given == STEPWELL_RESUME_YES;
    /* The job is anonymous only if the user named none, and only min_trainers makes it resume. */
    config->anonymous &= config->resume && given == STEPWELL_RESUME_DEFAULT && !text;
    if (text && !text_to_switch(text, &config->resume))
        return fail(status, CODE_INVALID, "STEPWELL_RESUME is '%s'; make it 1 or 0", text);
    bool is_refused = !config->resume && (text || given == STEPWELL_RESUME_NO);
    config->run = is_refused ? 0 : run_identify(config->job, config->rank);
    if (config->resume && !*config->address && (text || given == STEPWELL_RESUME_YES) &&
        !setting(NULL, "STEPWELL_CHECKPOINT_STORAGE"))
        return fail(status, CODE_INVALID,
                    "there is nothing to resume on a private shard, which ends with its trainer; "
                    "set STEPWELL_CHECKPOINT_STORAGE, run stepwell-server and give its address, or "
                    "do without resume");
    return true;
}

static bool resolve_transport(struct config *config, const char *name, struct status *status)
{
    config->grpc_only = name && strcmp(name, "grpc") == 0;
    if (name && !config->grpc_only && strcmp(name, "auto") != 0)
        return fail(status, CODE_INVALID, "there is no transport '%s'; use \"auto\" or \"grpc\"",
                    name);
    return true;
}

/* Checks the device's name. There is no "auto", since the caller has already placed its tensors. */
static bool resolve_device(struct config *config, const char *name, struct status *status)
{
    text_format(config->device, sizeof config->device, "%s", name ? name : "cpu");
    if (strcmp(config->device, "cpu") == 0 || strncmp(config->device, "cuda:", 5) == 0)
        return true;
    return fail(status, CODE_UNSUPPORTED, "tensors cannot be on '%s'; use \"cpu\" or \"cuda:K\"",
                config->device);
}

/* Resolves a reader's options. A reader has no rank, even if it has inherited a trainer's
 * variables. */
static bool resolve_reader(struct config *config, const stepwell_options *options,
                           struct status *status)
{
    *config = (struct config){.timeout_ms = config->timeout_ms};
    if (!setting(options->address, "STEPWELL_ADDRESS"))
        return fail(status, CODE_INVALID,
                    "a reader needs a cluster to read; give an address or set STEPWELL_ADDRESS "
                    "(or, to train, give a rule)");
    if (!resolve_device(config, options->device, status))
        return false;
    if (!resolve_address(config, options->address, status))
        return false;
    if (!resolve_job(config, options->job, status))
        return false;
    return resolve_transport(config, options->transport, status);
}

bool config_resolve(struct config *config, const stepwell_options *options, struct status *status)
{
    config->timeout_ms = options->timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS;
    config->min_trainers = options->min_trainers;
    config->dtypes = (struct wire_dtypes){(enum dtype)options->gradient_dtype,
                                          (enum dtype)options->weight_dtype};
    if (!options->rule)
        return resolve_reader(config, options, status);
    config->rule = rule_find(options->rule, status);
    if (!config->rule)
        return false;
    if (!wire_dtypes_check(config->dtypes, status))
        return false;
    if (!resolve_rank(config, options, status))
        return false;
    if (!rank_check(config->rank, config->world_size, config->min_trainers, status))
        return false;
    if (!resolve_device(config, options->device, status))
        return false;
    if (!resolve_address(config, options->address, status))
        return false;
    if (!resolve_job(config, options->job, status))
        return false;
    if (!resolve_resume(config, options->resume, status))
        return false;
    return resolve_transport(config, options->transport, status);
}
