#include "client/cli/rank_environment.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/text.h"

enum {
    MAX_ADDED = 20,
    ENTRY_BYTES = 64,
};

struct added_entries {
    size_t count;
    char entries[MAX_ADDED][ENTRY_BYTES];
};

__attribute__((format(printf, 2, 3))) static void add(struct added_entries *added,
                                                      const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    text_vformat(added->entries[added->count++], ENTRY_BYTES, format, arguments);
    va_end(arguments);
}

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value;
}

static void add_variables(struct added_entries *added, const struct rank_variables *variables)
{
    static const char *const scopes[] = {"", "LOCAL_", "ROLE_"};
    for (size_t i = 0; i < sizeof scopes / sizeof *scopes; i++) {
        add(added, "%sRANK=%u", scopes[i], variables->rank);
        add(added, "%sWORLD_SIZE=%u", scopes[i], variables->world_size);
    }
    add(added, "GROUP_RANK=0");
    add(added, "GROUP_WORLD_SIZE=1");
    add(added, "ROLE_NAME=default");
    if (variables->master_port) {
        add(added, "MASTER_ADDR=127.0.0.1");
        add(added, "MASTER_PORT=%u", variables->master_port);
    }
    add(added, "TORCHELASTIC_USE_AGENT_STORE=False");
    add(added, "TORCHELASTIC_RESTART_COUNT=%u", variables->restarts);
    add(added, "TORCHELASTIC_MAX_RESTARTS=%u", variables->max_restarts);
    add(added, "TORCHELASTIC_RUN_ID=%016" PRIx64, variables->run);
    if (!is_set("STEPWELL_RUN_ID"))
        add(added, "STEPWELL_RUN_ID=%016" PRIx64, variables->run);
    if (!is_set("OMP_NUM_THREADS"))
        add(added, "OMP_NUM_THREADS=%u", variables->threads);
    /* torchrun runs `python -u`. Output to a file would otherwise be late, and lost in a kill. */
    if (!getenv("PYTHONUNBUFFERED"))
        add(added, "PYTHONUNBUFFERED=1");
}

static bool is_replaced(const char *entry, const struct added_entries *added)
{
    size_t name_bytes = strcspn(entry, "=") + 1;
    if (strncmp(entry, "MASTER_ADDR=", name_bytes) == 0 ||
        strncmp(entry, "MASTER_PORT=", name_bytes) == 0)
        return true;
    for (size_t i = 0; i < added->count; i++)
        if (strncmp(entry, added->entries[i], name_bytes) == 0)
            return true;
    return false;
}

char **rank_environment(const struct rank_variables *variables)
{
    size_t inherited = 0;
    while (environ[inherited])
        inherited++;
    /* The text of the added entries follows the list, in the same allocation. */
    size_t slots = inherited + MAX_ADDED + 1;
    char **list = calloc(1, slots * sizeof *list + sizeof(struct added_entries));
    if (!list)
        return NULL;
    struct added_entries *added = (struct added_entries *)&list[slots];
    add_variables(added, variables);
    char **next = list;
    for (size_t i = 0; i < added->count; i++)
        *next++ = added->entries[i];
    for (size_t i = 0; i < inherited; i++)
        if (!is_replaced(environ[i], added))
            *next++ = environ[i];
    return list;
}
