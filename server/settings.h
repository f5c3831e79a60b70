/* The settings of stepwell-server, read from its flags and from their environment variables. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/grpc/credentials.h"
#include "server/lead/job/tuner.h"
#include "stepwell/v1/training.pb-c.h"

/* FLAGS in settings.c describes each field. The strings live as long as the process, and are NULL
 * for a flag that has no default and was not given. */
struct server_settings {
    /* The cluster. */
    const char *listen;
    const char *advertise; /* use settings_address(), which supplies the default */
    const char *lead;      /* NULL on shard 0 */
    uint32_t shard;
    uint32_t shards;
    uint64_t lease_ms;
    int owner_pid; /* the program that started this shard for itself; 0 for none */

    /* Speed. */
    const char *device;
    uint32_t threads; /* 0 for as many as the process may run */
    const char *early_name;
    enum early early;
    uint32_t fusion_kib;     /* 0 unless it is given */
    uint64_t fusion_wait_ms; /* 0 unless it is given */
    bool autotune;
    const char *differences_name;
    Wire__DifferenceMode difference_mode;

    /* Checkpoints. */
    const char *checkpoint_storage;
    uint32_t checkpoint_every_steps; /* 0 for never */
    uint64_t checkpoint_every_ms;    /* 0 for never */
    uint64_t storage_timeout_ms;
    uint64_t stop_ms;

    /* Monitoring. */
    const char *probe_listen;
    const char *metrics_listen;
    const char *timeline;
    const char *tuning_log;
    bool log_json;

    /* Security. */
    struct credential_files credentials; /* its token is the one by which shards know each other */
    const char *token_file;
    const char *read_token_file;
    bool mutual;
    bool insecure;

    /* Limits. */
    uint32_t max_message_mib;
    uint32_t max_tensors;
    uint32_t max_name_bytes;
    uint32_t max_jobs;
    uint32_t max_connections;
    uint32_t max_streams;
    uint32_t max_memory_mib; /* 0 for what the machine has */
};

/* Reads and checks the settings. For --help and --version, prints the answer and exits. */
bool settings_parse(int argc, char **argv, struct server_settings *settings, struct status *status);

/* Returns whether a caller must prove who it is, by a token or by a certificate. */
static inline bool settings_authenticate_callers(const struct server_settings *settings)
{
    return settings->token_file || settings->mutual;
}

/* Writes the HOST:PORT at which others reach this shard. `port` is the one that it really listens
 * on, since --listen may have asked for any. */
void settings_address(const struct server_settings *settings, int port, char *address, size_t size);
