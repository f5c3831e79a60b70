/* What stepwell-server was told, by its flags and their variables. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/grpc/credentials.h"
#include "server/lead/job/tuner.h"

/* The strings live as long as the process. */
struct settings {
    const char *listen;
    const char *advertise; /* NULL unless given: use settings_address() */
    const char *lead;      /* NULL on shard 0 */
    const char *device;
    uint32_t shard;
    uint32_t shards;
    uint32_t threads; /* 0 for as many as the process may run */
    uint64_t lease_ms;
    const char *early_name;
    enum early early;
    uint32_t fusion_kib; /* 0 unless given, here and below */
    uint64_t fusion_wait_ms;
    const char *tuning_log;
    const char *checkpoint_storage;  /* NULL for none */
    uint32_t checkpoint_every_steps; /* 0 for never, here and below */
    uint64_t checkpoint_every_ms;
    uint64_t storage_timeout_ms;
    uint64_t stop_ms;
    const char *probe_listen; /* NULL for none, here and below */
    const char *metrics_listen;
    const char *timeline;
    bool log_json;
    struct credential_files credentials; /* with the shards' token */
    const char *token_file;
    const char *read_token_file;
    bool mutual;
    uint32_t max_message_mib;
    uint32_t max_tensors;
    uint32_t max_name_bytes;
    uint32_t max_jobs;
    uint32_t max_connections;
    uint32_t max_streams;
    uint32_t max_memory_mib; /* 0 for what the machine has */
    bool insecure;
    int owner_pid; /* 0 for none */
};

/* For --help and --version it prints the answer and exits. */
bool settings_parse(int argc, char **argv, struct settings *settings, struct status *status);

/* Whether a caller must prove who it is. */
static inline bool settings_admit_few(const struct settings *settings)
{
    return settings->token_file || settings->mutual;
}

/* The HOST:PORT at which others reach this shard, given the port that it really listens on. */
void settings_address(const struct settings *settings, int port, char *address, size_t size);
