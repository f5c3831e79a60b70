/* Reads the `checkpoint_storage` keys from a YAML or JSON file. Some of their values are secrets,
 * so no error quotes a value. */
#pragma once

#include <jansson.h>

#include "common/base/status.h"

/* Returns whether a value of --checkpoint-storage names such a file, by its extension. */
bool keys_is_file(const char *value);

/* Returns whether a key belongs in the `checkpoint_storage` section. Such a key is refused if it
 * stands beside the section, where it would be ignored. */
typedef bool key_test(const char *key);

/* Returns the keys as a JSON object, which the caller frees. They are those of the section or, if
 * the file has none, of the whole file. A YAML list or mapping becomes an empty array. */
json_t *keys_read(const char *path, key_test *is_storage_key, struct status *status);
