/* What a value of --checkpoint-storage means: where the storage is, how to get in, and what to
 * keep. See docs/storage.md. */
#pragma once

#include "common/base/status.h"
#include "storage/retention.h"

enum {
    MAX_LOCATION_BYTES = 3072,
    MAX_SETTINGS = 16,
};

struct storage_config {
    char location[MAX_LOCATION_BYTES + 1]; /* an absolute folder or a URL, with no secret */
    char remote[MAX_LOCATION_BYTES + 16];  /* the same as rclone spells it; empty for a folder */
    struct setting {
        char *variable; /* NAME=value, for rclone's environment */
        bool secret;
    } settings[MAX_SETTINGS];
    size_t setting_count;
    /* The oldest rclone that will do is 1.`minor`, because of `purpose`. */
    struct rclone_need {
        unsigned minor;
        const char *purpose;
    } rclone;
    struct retention retention;
};

/* Touches nothing but a file of keys. Even after a failure the config needs freeing. */
bool storage_config_load(struct storage_config *config, const char *value, struct status *status);
void storage_config_free(struct storage_config *config);
