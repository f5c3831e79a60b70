#include "server/settings.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "common/base/address.h"
#include "common/base/options.h"
#include "common/base/text.h"

#define FIELD(name) offsetof(struct server_settings, name)
#define NOT_GIVEN UINT64_MAX

enum {
    DEFAULT_CHECKPOINT_EVERY_MS = 600000
};

static const struct flag FLAGS[] = {
    {"listen", FLAG_LISTEN_ADDRESS, FIELD(listen), "HOST:PORT", DEFAULT_ADDRESS,
     .help = "Where to serve. Port 0 takes any free port; the first line of output says which."},
    {"advertise", FLAG_ADDRESS, FIELD(advertise), "HOST:PORT",
     .help = "Where trainers reach this shard. By default that is where it listens, with this "
             "machine's name in place of 0.0.0.0 or [::]."},
    {"shard", FLAG_NUMBER, FIELD(shard), "I", "0", .most = MAX_SHARDS - 1,
     .help = "This shard's index. Shard 0 is the lead."},
    {"shards", FLAG_NUMBER, FIELD(shards), "N", "1", .least = 1, .most = MAX_SHARDS,
     .help = "How many shards the cluster has."},
    {"lead", FLAG_ADDRESS, FIELD(lead), "HOST:PORT",
     .help = "Where shard 0 is. Shard 0 ignores this, so all shards can be given the same."},
    {"device", FLAG_TEXT, FIELD(device), "auto|cpu|cuda:K", "auto",
     .help = "Where the weights and the optimizer state are kept and stepped. auto is cuda:0 if "
             "there is a GPU."},
    {"threads", FLAG_NUMBER, FIELD(threads), "N", "0", .most = 1024,
     .help = "Threads for arithmetic. 0 means as many as the CPU affinity and quota allow."},
    {"lease", FLAG_SECONDS, FIELD(lease_ms), "SECONDS", "10", .least = 0.5, .most = 86400,
     .help = "How long a trainer may go unheard before it counts as dead. Trainers renew their "
             "leases in the background, so a slow step does not count."},
    {"differences", FLAG_TEXT, FIELD(differences_name), "auto|on|off", "auto",
     .help = "On the lead: whether weights go over gRPC as exact differences from those that the "
             "receiver has. auto sends them beyond loopback, where they shorten a step or a read."},
    {"early", FLAG_TEXT, FIELD(early_name), "auto|none|weights|push|both", "auto",
     .help = "What goes over gRPC speculatively: weights before the decision, or gradients during "
             "backward. auto is both beyond loopback."},
    {"fusion-kib", FLAG_NUMBER, FIELD(fusion_kib), "N", .least = 64, .most = MAX_FUSION_KIB,
     .help = "The size of a message of gradients or weights."},
    {"fusion-wait", FLAG_SECONDS, FIELD(fusion_wait_ms), "SECONDS", .least = 0.001, .most = 1,
     .help = "The longest that an early gradient waits for others to fill its message."},
    {"autotune", FLAG_SWITCH, FIELD(autotune),
     .help = "Try other values in each job's first steps, for those of the last three that are not "
             "given, and keep the fastest."},
    {"tuning-log", FLAG_TEXT, FIELD(tuning_log), "FILE",
     .help = "Autotune, and append each trial to this CSV file."},
    {"checkpoint-storage", FLAG_TEXT, FIELD(checkpoint_storage), "DIR|URL|FILE",
     .help = "Where checkpoints are kept: a folder that all shards share, an s3://, gs:// or "
             "azure:// URL, or a YAML or JSON file that describes one."},
    {"checkpoint-every-steps", FLAG_NUMBER, FIELD(checkpoint_every_steps), "N", .least = 1,
     .most = INT_MAX,
     .help = "Save each job in the background whenever its step count passes a multiple of this."},
    {"checkpoint-every-seconds", FLAG_SECONDS, FIELD(checkpoint_every_ms), "SECONDS", .most = 1e8,
     .help =
         "Save each job that has changed in the background, this long after its last checkpoint. "
         "With a storage and neither of these two flags, it is 600. With 0 alone, jobs are saved "
         "only on request and when a shard stops."},
    {"storage-timeout", FLAG_SECONDS, FIELD(storage_timeout_ms), "SECONDS", "60", .least = 0.1,
     .most = 86400,
     .help =
         "How long the checkpoint storage may leave a request without an answer. A transfer that "
         "is making progress may take longer."},
    {"stop-seconds", FLAG_SECONDS, FIELD(stop_ms), "SECONDS", "30", .most = 86400,
     .help = "How long a shard that is told to stop keeps trying to save the jobs, if the storage "
             "fails or another shard is away. A save that is making progress is not cut short."},
    {"tls-cert", FLAG_TEXT, FIELD(credentials.certificate), "FILE",
     .help = "Serve over TLS with this certificate, in PEM. It is shown to other shards too."},
    {"tls-key", FLAG_TEXT, FIELD(credentials.key), "FILE", .help = "Its key."},
    {"tls-ca", FLAG_TEXT, FIELD(credentials.ca), "FILE",
     .help = "The authority by which to trust other shards and, with --tls-mutual, callers."},
    {"tls-server-name", FLAG_TEXT, FIELD(credentials.server_name), "NAME",
     .help = "The name in other shards' certificates, if that is not their hosts'."},
    {"tls-mutual", FLAG_SWITCH, FIELD(mutual),
     .help = "Admit only callers with a certificate from that authority."},
    {"token-file", FLAG_TEXT, FIELD(token_file), "FILE",
     .help = "Admit only callers with a token. Those in this file, one a line, may train and "
             "manage jobs."},
    {"read-token-file", FLAG_TEXT, FIELD(read_token_file), "FILE",
     .help = "Tokens that may only read."},
    {"shard-token-file", FLAG_TEXT, FIELD(credentials.token), "FILE",
     .help = "The token by which shards know each other."},
    {"insecure", FLAG_SWITCH, FIELD(insecure),
     .help =
         "Allow listening beyond loopback without TLS, or with neither tokens nor --tls-mutual."},
    {"probe-listen", FLAG_LISTEN_ADDRESS, FIELD(probe_listen), "HOST:PORT",
     .help = "Also serve gRPC health alone here, with no TLS and no token, for Kubernetes."},
    {"metrics-listen", FLAG_LISTEN_ADDRESS, FIELD(metrics_listen), "HOST:PORT",
     .help = "Serve Prometheus metrics at /metrics here, with no TLS and no token."},
    {"timeline", FLAG_TEXT, FIELD(timeline), "FILE",
     .help = "Append the phases of each step to this file, for Perfetto or chrome://tracing. "
             "Trainers read the variable too."},
    {"log-json", FLAG_SWITCH, FIELD(log_json), .help = "Write each log line as a JSON object."},
    {"max-message-mib", FLAG_NUMBER, FIELD(max_message_mib), "N", "32", .least = 4,
     .most = MAX_MESSAGE_MIB, .help = "The largest message that a caller may send."},
    {"max-tensors", FLAG_NUMBER, FIELD(max_tensors), "N", "65536", .least = 1, .most = MAX_TENSORS,
     .help = "The most tensors in a job."},
    {"max-name-bytes", FLAG_NUMBER, FIELD(max_name_bytes), "N", "1023", .least = 16,
     .most = MAX_TENSOR_NAME_BYTES,
     .help = "The longest name of a tensor or a job. A job's is never over 255."},
    {"max-jobs", FLAG_NUMBER, FIELD(max_jobs), "N", "256", .least = 1, .most = MAX_JOBS,
     .help = "The most jobs in the cluster."},
    {"max-connections", FLAG_NUMBER, FIELD(max_connections), "N", "8192", .least = 4,
     .most = 1 << 20,
     .help = "The most connections with calls on them. A trainer has one to each shard, and two "
             "more to the lead."},
    {"max-streams", FLAG_NUMBER, FIELD(max_streams), "N", "512", .least = 2, .most = 1 << 20,
     .help = "The most calls at once on one connection."},
    {"max-memory-mib", FLAG_NUMBER, FIELD(max_memory_mib), "N", "0", .most = INT_MAX,
     .help =
         "The most that this shard takes for all jobs' weights, moments, sums and snapshots, and "
         "for saves, loads and listings. 0 means what is free."},
    {"owner-pid", FLAG_NUMBER, FIELD(owner_pid), "PID", .least = 1, .most = INT_MAX,
     .help = "Exit once this process is no longer the shard's parent, and log only trouble."},
    {0},
};

static const struct usage USAGE = {
    .program = "stepwell-server",
    .summary = "Runs one shard of a Stepwell cluster. With no flags it is a whole cluster of one "
               "shard. Shards and trainers may start in any order.",
    .flags = FLAGS,
};

static bool check_shard_index(const struct server_settings *settings, struct status *status)
{
    if (settings->shard >= settings->shards)
        return fail(status, CODE_INVALID,
                    "--shard %u is not below --shards %u; number the shards from 0, and give each "
                    "the size of the whole cluster",
                    settings->shard, settings->shards);
    if (settings->shard > 0 && !settings->lead)
        return fail(status, CODE_INVALID,
                    "shard %u does not know where its lead is; give shard 0's address as --lead "
                    "HOST:PORT",
                    settings->shard);
    return true;
}

static bool check_addresses(const struct server_settings *settings, struct status *status)
{
    struct address address;
    if (!address_parse(settings->listen, &address, status))
        return false;
    bool secured = settings->credentials.certificate && settings_authenticate_callers(settings);
    if (!address_is_loopback(&address) && !secured && !settings->insecure)
        return fail(status, CODE_INVALID,
                    "--listen %s is beyond loopback, where whoever reaches it could read, change "
                    "and delete every job; give --tls-cert with --token-file or --tls-mutual or, "
                    "on a network that you trust, add --insecure",
                    settings->listen);
    if (settings->advertise && address_parse(settings->advertise, &address, status) &&
        address_is_wildcard(&address))
        return fail(status, CODE_INVALID,
                    "--advertise %s names no machine; give a name or an address that trainers can "
                    "reach",
                    settings->advertise);
    return true;
}

static bool check_credentials(const struct server_settings *settings, struct status *status)
{
    const struct credential_files *files = &settings->credentials;
    if ((files->ca || settings->mutual) && !files->certificate)
        return fail(status, CODE_INVALID, "TLS needs a certificate; give --tls-cert and --tls-key");
    if (files->certificate && !files->ca && (settings->mutual || settings->shards > 1))
        return fail(status, CODE_INVALID,
                    "there is no authority by which to trust %s; give --tls-ca",
                    settings->mutual ? "callers" : "the other shards");
    if (settings->read_token_file && !settings->token_file)
        return fail(status, CODE_INVALID,
                    "--read-token-file means nothing while a caller with no token may write; give "
                    "--token-file too");
    if (settings_authenticate_callers(settings) && settings->shards > 1 && !files->token)
        return fail(
            status, CODE_INVALID,
            "shards could not tell each other from trainers; give all the same --shard-token-file");
    return true;
}

/* Supplies the default time between checkpoints, and checks that a schedule has a storage. */
static bool resolve_checkpoint_schedule(struct server_settings *settings, struct status *status)
{
    if (settings->checkpoint_every_ms == NOT_GIVEN) {
        bool is_default = settings->checkpoint_storage && !settings->checkpoint_every_steps;
        settings->checkpoint_every_ms = is_default ? DEFAULT_CHECKPOINT_EVERY_MS : 0;
    }
    bool has_schedule = settings->checkpoint_every_steps || settings->checkpoint_every_ms;
    if (settings->checkpoint_storage || !has_schedule)
        return true;
    return fail(status, CODE_INVALID,
                "--checkpoint-every-%s has nowhere to save; give --checkpoint-storage",
                settings->checkpoint_every_steps ? "steps" : "seconds");
}

/* Returns the index of a flag's `value` in `names`, which ends with NULL, or -1 if it is not there.
 */
static int parse_choice(const char *flag, const char *value, const char *const *names,
                        struct status *status)
{
    char choices[64] = "";
    for (int i = 0; names[i]; i++) {
        if (strcmp(value, names[i]) == 0)
            return i;
        const char *separator = names[i + 1] ? ", " : " or ";
        text_append(choices, sizeof choices, "%s%s", i > 0 ? separator : "", names[i]);
    }
    status_set(status, CODE_INVALID, "--%s is '%s'; choose %s", flag, value, choices);
    return -1;
}

static bool parse_choices(struct server_settings *settings, struct status *status)
{
    /* Each list is in the order of its enum. */
    static const char *const earlies[] = {"auto", "none", "weights", "push", "both", NULL};
    static const char *const modes[] = {"auto", "on", "off", NULL};
    int early = parse_choice("early", settings->early_name, earlies, status);
    int mode = parse_choice("differences", settings->differences_name, modes, status);
    if (early < 0 || mode < 0)
        return false;
    settings->early = (enum early)early;
    settings->difference_mode = (Wire__DifferenceMode)mode;
    return true;
}

bool settings_parse(int argc, char **argv, struct server_settings *settings, struct status *status)
{
    struct server_settings parsed = {.checkpoint_every_ms = NOT_GIVEN};
    if (!options_parse(&USAGE, argc, argv, &parsed, status))
        return false;
    if (!check_shard_index(&parsed, status))
        return false;
    if (!check_credentials(&parsed, status))
        return false;
    if (!check_addresses(&parsed, status))
        return false;
    if (!resolve_checkpoint_schedule(&parsed, status))
        return false;
    if (!parse_choices(&parsed, status))
        return false;
    if (parsed.shard == 0)
        parsed.lead = NULL;
    *settings = parsed;
    return true;
}

void settings_address(const struct server_settings *settings, int port, char *address, size_t size)
{
    if (settings->advertise) {
        text_format(address, size, "%s", settings->advertise);
        return;
    }
    struct address own = {0};
    struct status unused; /* settings_parse() has checked the address */
    if (address_parse(settings->listen, &own, &unused) && address_is_wildcard(&own))
        gethostname(own.host, sizeof own.host);
    text_format(address, size, "%s:%d", own.host, port);
}
