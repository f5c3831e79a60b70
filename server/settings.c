#include "server/settings.h"

#include <limits.h>
#include <unistd.h>

#include "common/address.h"
#include "common/options.h"
#include "common/text.h"

#define FIELD(name) offsetof(struct settings, name)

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
    {"checkpoint-storage", FLAG_TEXT, FIELD(checkpoint_storage), "DIR|URL|FILE",
     .help = "Where checkpoints are kept: a folder that all shards share, an s3://, gs:// or "
             "azure:// URL, or a YAML or JSON file that describes one."},
    {"checkpoint-every-steps", FLAG_NUMBER, FIELD(checkpoint_every_steps), "N", .least = 1,
     .most = INT_MAX,
     .help = "Save each job in the background whenever its step count passes a multiple of this."},
    {"checkpoint-every-seconds", FLAG_SECONDS, FIELD(checkpoint_every_ms), "SECONDS", .least = 0.1,
     .most = 1e8,
     .help =
         "Save each job that has stepped in the background, this long after its last checkpoint."},
    {"insecure", FLAG_SWITCH, FIELD(insecure),
     .help = "Allow listening beyond loopback. Whoever reaches the port can then read, change and "
             "delete every job."},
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

static bool check_place(const struct settings *settings, struct status *status)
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

static bool check_addresses(const struct settings *settings, struct status *status)
{
    struct address address;
    if (!address_parse(settings->listen, &address, status))
        return false;
    if (!address_is_loopback(&address) && !settings->insecure)
        return fail(status, CODE_INVALID,
                    "--listen %s is beyond loopback, where whoever reaches it could read, change "
                    "and delete every job; on a network that you trust, add --insecure",
                    settings->listen);
    if (settings->advertise && address_parse(settings->advertise, &address, status) &&
        address_is_wildcard(&address))
        return fail(status, CODE_INVALID,
                    "--advertise %s names no machine; give a name or an address that trainers can "
                    "reach",
                    settings->advertise);
    return true;
}

static bool check_checkpoints(const struct settings *settings, struct status *status)
{
    if (settings->checkpoint_storage ||
        !(settings->checkpoint_every_steps || settings->checkpoint_every_ms))
        return true;
    return fail(status, CODE_INVALID,
                "--checkpoint-every-%s has nowhere to save; give --checkpoint-storage",
                settings->checkpoint_every_steps ? "steps" : "seconds");
}

bool settings_parse(int argc, char **argv, struct settings *settings, struct status *status)
{
    struct settings parsed = {0};
    if (!options_parse(&USAGE, argc, argv, &parsed, status) || !check_place(&parsed, status) ||
        !check_addresses(&parsed, status) || !check_checkpoints(&parsed, status))
        return false;
    if (parsed.shard == 0)
        parsed.lead = NULL;
    *settings = parsed;
    return true;
}

void settings_address(const struct settings *settings, int port, char *address, size_t size)
{
    if (settings->advertise) {
        text_format(address, size, "%s", settings->advertise);
        return;
    }
    struct address own = {0};
    struct status unused; /* settings_parse() has seen that it parses */
    if (address_parse(settings->listen, &own, &unused) && address_is_wildcard(&own))
        gethostname(own.host, sizeof own.host);
    text_format(address, size, "%s:%d", own.host, port);
}
