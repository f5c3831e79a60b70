/* Reads the `checkpoint_storage` keys from a YAML or JSON file. Some of their values are secrets,
 * so no error quotes a value. */
#pragma once

#include <jansson.h>

#include "common/status.h"

/* Whether a value of --checkpoint-storage names such a file. */
bool keys_is_file(const char *value);

/* An object, which the caller frees. Of YAML, any value that is not a scalar becomes an array. */
json_t *keys_read(const char *path, struct status *status);
