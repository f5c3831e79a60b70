#include "storage/config.h"

#include <unistd.h>

#include "common/text.h"
#include "storage/store.h"

const struct store_kind bucket_store;

bool storage_config_load(struct storage_config *config, const char *value, struct status *status)
{
    *config = (struct storage_config){.retention = {0, 1, 1}};
    if (value[0] != '/' && !getcwd(config->location, sizeof config->location))
        return fail(status, CODE_INVALID, "the current folder is gone");
    text_append(config->location, sizeof config->location, "%s%s", value[0] == '/' ? "" : "/",
                value);
    return true;
}

void storage_config_free(struct storage_config *config)
{
    (void)config;
}
