/* Reads the `checkpoint_storage` keys from a YAML or JSON file. Some of their values are secrets,
 * so no error quotes a value. */
#pragma once

#include <jansson.h>

#include "common/base/status.h"

/* Whether a value of --checkpoint-storage names such a file. */
bool keys_is_file(const char *value);

/* Whether a key is one of the storage's, which it is an error to have outside their section. */
typedef bool key_test(const char *key);

/* An object, which the caller frees. Of YAML, any value that is not a scalar becomes an array. */
json_t *keys_read(const char *path, key_test *is_ours, struct status *status);
