/* stepwell status: shows what a cluster is doing, as a report or as JSON. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/endpoint.h"
#include "client/cli/json.h"
#include "client/cli/safe.h"
#include "common/wire/methods.h"
#include "kernels/rule.h"
#include "stepwell/v1/state.pb-c.h"

static const char *plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

static const char *phase_name(Wire__JobStatus__Phase phase)
{
    switch (phase) {
    case WIRE__JOB_STATUS__PHASE__PHASE_GATHERING:
        return "gathering";
    case WIRE__JOB_STATUS__PHASE__PHASE_TRAINING:
        return "training";
    case WIRE__JOB_STATUS__PHASE__PHASE_IDLE:
        return "idle";
    case WIRE__JOB_STATUS__PHASE__PHASE_FAILED:
        return "failed";
    case WIRE__JOB_STATUS__PHASE__PHASE_STORED:
        return "stored";
    default:
        return "in a phase that only a newer release knows";
    }
}

static const char *transport_name(Wire__Transport transport)
{
    switch (transport) {
    case WIRE__TRANSPORT__TRANSPORT_GRPC:
        return "gRPC";
    case WIRE__TRANSPORT__TRANSPORT_SHARED_MEMORY:
        return "shared memory";
    case WIRE__TRANSPORT__TRANSPORT_DEVICE_MEMORY:
        return "device memory";
    default:
        return "an unknown transport";
    }
}

static void print_shard(const Wire__ShardStatus *shard)
{
    printf("  shard %-3u %-21s ", shard->index, safe(shard->address).text);
    if (shard->connected)
        printf("%10s on %s\n", text_bytes(shard->bytes).text, safe(shard->device).text);
    else
        puts("not connected");
}

static void print_trainer(const Wire__TrainerStatus *trainer)
{
    printf("  rank %-4u %s, on %s%s\n", trainer->rank, safe(trainer->process).text,
           safe(trainer->device).text, trainer->sitting_out ? ", sitting out" : "");
    if (trainer->nccl_ranks > 0)
        printf("%12sNCCL among %u ranks\n", "", trainer->nccl_ranks);
    else if (trainer->nccl_reason[0])
        printf("%12sno NCCL (%s)\n", "", safe(trainer->nccl_reason).text);
    for (size_t i = 0; i < trainer->n_paths; i++) {
        const Wire__Path *path = trainer->paths[i]->path;
        uint32_t shards = trainer->paths[i]->shards;
        if (!path)
            continue;
        printf("%12s%s to %u shard%s", "", transport_name(path->transport), shards, plural(shards));
        if (path->reason[0])
            printf(" (%s)", safe(path->reason).text);
        putchar('\n');
    }
}

static void print_saving(const Wire__JobStatus *job)
{
    const Wire__Checkpoint *checkpoint = job->checkpoint;
    if (checkpoint)
        printf("  saved     step %" PRIu64 " as checkpoint %" PRIu64 ", at %s\n", checkpoint->step,
               checkpoint->id, safe(checkpoint->time).text);
    if (job->save_failure[0])
        printf("  UNSAVED   %s\n", safe(job->save_failure).text);
    if (job->activity[0])
        printf("  busy      %s\n", safe(job->activity).text);
}

static void print_owner_of_state(const char *separator, const char *rule)
{
    if (strcmp(rule, trainer_rule.name) == 0)
        printf("%sa trainer-side optimizer's", separator);
    else
        printf("%s%s's", separator, safe(rule).text);
}

static void print_job(const Wire__JobStatus *job)
{
    printf("\nJob '%s': %s, at step %" PRIu64, safe(job->name).text, phase_name(job->phase),
           job->step);
    if (job->skipped_steps > 0)
        printf(" (%" PRIu64 " skipped)", job->skipped_steps);
    uint64_t bytes = 0;
    for (size_t i = 0; i < job->n_shard_bytes; i++)
        bytes += job->shard_bytes[i];
    printf("\n  model     %" PRIu64 " parameter%s in %u tensor%s; %s with ", job->parameters,
           plural(job->parameters), job->tensors, plural(job->tensors), text_bytes(bytes).text);
    print_owner_of_state("", job->rule);
    for (size_t i = 1; i < job->n_rules; i++)
        print_owner_of_state(i + 1 < job->n_rules ? ", " : " and ", job->rules[i]);
    printf(" state\n");
    if (job->data && job->data->order)
        printf("  data      epoch %" PRIu64 ", with %" PRIu64 " of %" PRIu64 " samples used\n",
               job->data->data_epoch, job->data->samples_used, job->data->order->length);
    if (job->waiting_for[0]) {
        bool failed = job->phase == WIRE__JOB_STATUS__PHASE__PHASE_FAILED;
        printf("  %-9s %s", failed ? "cause" : "waits for", safe(job->waiting_for).text);
        if (!failed && job->waiting_seconds > 0)
            printf(", since %" PRIu64 " s ago", job->waiting_seconds);
        putchar('\n');
    }
    print_saving(job);
    printf("  trainers  %zu of %u", job->n_trainers, job->world_size);
    if (job->min_trainers > 0)
        printf(", and it needs %u", job->min_trainers);
    putchar('\n');
    for (size_t i = 0; i < job->n_trainers; i++)
        print_trainer(job->trainers[i]);
}

static void print_problem(const Wire__Problem *problem)
{
    uint64_t seconds = problem->seconds_ago;
    if (seconds < 120)
        printf("  %3" PRIu64 " s ago    ", seconds);
    else if (seconds < 7200)
        printf("  %3" PRIu64 " min ago  ", seconds / 60);
    else
        printf("  %3" PRIu64 " h ago    ", seconds / 3600);
    if (problem->job[0])
        printf("job '%s': ", safe(problem->job).text);
    puts(safe(problem->message).text);
}

static void print_report(const char *address, const Wire__GetStatusResponse *cluster)
{
    printf("Stepwell %s at %s\n", safe(cluster->version).text, address);
    for (size_t i = 0; i < cluster->n_shards; i++)
        print_shard(cluster->shards[i]);
    if (cluster->n_jobs == 0)
        puts("\nNo jobs.");
    for (size_t i = 0; i < cluster->n_jobs; i++)
        print_job(cluster->jobs[i]);
    if (cluster->n_problems > 0)
        puts("\nRecent problems");
    for (size_t i = 0; i < cluster->n_problems; i++)
        print_problem(cluster->problems[i]);
}

static int run(const struct arguments *arguments, struct status *status)
{
    Wire__GetStatusRequest request = WIRE__GET_STATUS_REQUEST__INIT;
    if (arguments->job)
        request.job = arguments->job;
    struct message *message = call_lead_once(arguments, "waiting for the lead", &METHOD_GET_STATUS,
                                             &request.base, status);
    if (!message)
        return EXIT_FAILURE;
    bool printed = true;
    if (arguments->json)
        printed = json_print_message(message->body, stdout, status);
    else
        print_report(arguments->address, (const Wire__GetStatusResponse *)message->body);
    message_free(message);
    return printed ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct flag FLAGS[] = {
    {"job", FLAG_TEXT, ARGUMENT(job), "NAME", .help = "Report this job alone."},
    {"json", FLAG_SWITCH, ARGUMENT(json), .no_variable = true,
     .help = "Print stepwell.v1.GetStatusResponse as JSON, with every field present."},
    CLUSTER_FLAGS,
    {0},
};

const struct command COMMAND_STATUS = {
    .name = "status",
    .brief = "Show the shards, the jobs, and whom they wait for",
    .usage.program = "stepwell status",
    .usage.summary = "Shows each shard's device and memory; each job's step, its trainers, their "
                     "transports, its last checkpoint and whom it waits for; and the cluster's "
                     "recent problems.",
    .usage.flags = FLAGS,
    .run = run,
};
