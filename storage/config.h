/* Parses a value of --checkpoint-storage: where the storage is, which credentials reach it, and how
 * many checkpoints to keep. See docs/storage.md. */
#pragma once

#include "common/base/status.h"
#include "storage/retention.h"

enum {
    MAX_LOCATION_BYTES = 3072,
    MAX_SETTINGS = 16,
};

/* One variable of rclone's environment. */
struct rclone_setting {
    char *variable; /* NAME=value; the config owns it */
    bool secret;    /* the value must be masked in error messages */
};

/* A version 1.`minor` of rclone, and the feature that needs it. */
struct rclone_version {
    unsigned minor;
    const char *needed_for;
};

struct storage_config {
    char location[MAX_LOCATION_BYTES + 1]; /* an absolute folder or a URL, with no secret */
    struct retention retention;

    /* The rest are for an object store, and are empty for a folder. */
    char remote[MAX_LOCATION_BYTES + 16]; /* the location as rclone spells it */
    struct rclone_setting settings[MAX_SETTINGS];
    size_t setting_count;
    struct rclone_version oldest_rclone;
};

/* Fills the config from a folder's path, a URL, or the path of a file of keys. It reads that file,
 * but does not open the storage. The config needs freeing even after a failure. */
bool storage_config_load(struct storage_config *config, const char *value, struct status *status);
void storage_config_free(struct storage_config *config);
