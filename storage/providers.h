/* Turns the user's keys for an object store into rclone's settings, which are added to the config.
 * An argument is NULL if the user did not give that key. Its value is then taken from the
 * provider's usual environment variables. */
#pragma once

#include "storage/config.h"

bool provider_s3(struct storage_config *config, const char *endpoint_url, const char *access_key,
                 const char *secret_key, struct status *status);

bool provider_gcs(struct storage_config *config, struct status *status);

bool provider_azure(struct storage_config *config, const char *connection_string,
                    const char *account_url, const char *credential, struct status *status);
