#include "storage/storage_request.h"

#include "common/base/limits.h"
#include "storage/handlers.h"

#define KIND(name) WIRE__STORAGE_REQUEST__KIND__KIND_##name

enum {
    NEEDS_JOB = 1,
    NEEDS_CATALOG = 2,      /* the job's folder is listed before the handler runs */
    NEEDS_CLAIMED_NAME = 4, /* the id and the writer of a BEGIN */
};

static const struct storage_handler {
    bool (*run)(struct storage_request *request, struct status *status);
    unsigned needs;
} handlers[] = {
    [KIND(BEGIN)] = {storage_on_begin, NEEDS_JOB | NEEDS_CATALOG},
    [KIND(WRITE)] = {storage_on_write, NEEDS_JOB | NEEDS_CLAIMED_NAME},
    [KIND(COMMIT)] = {storage_on_commit, NEEDS_JOB | NEEDS_CATALOG | NEEDS_CLAIMED_NAME},
    [KIND(ABANDON)] = {storage_on_abandon, NEEDS_JOB | NEEDS_CATALOG | NEEDS_CLAIMED_NAME},
    [KIND(OPEN)] = {storage_on_open, NEEDS_JOB | NEEDS_CATALOG},
    [KIND(READ)] = {storage_on_read, NEEDS_JOB | NEEDS_CATALOG},
    [KIND(LIST)] = {storage_on_list, 0},
    [KIND(VERIFY)] = {storage_on_list, 0},
    [KIND(RETIRE)] = {storage_on_retire, NEEDS_JOB | NEEDS_CATALOG},
    [KIND(DELETE)] = {storage_on_delete, NEEDS_JOB | NEEDS_CATALOG},
    [KIND(CHECK)] = {storage_on_check, 0},
    [KIND(PROBE)] = {storage_on_probe, 0},
    [KIND(IDENTIFY)] = {storage_on_identify, 0},
};

bool storage_request_run(struct storage_request *request, struct status *status)
{
    const Wire__StorageRequest *args = request->args;
    size_t kind = (size_t)args->kind;
    if (kind >= sizeof handlers / sizeof *handlers || !handlers[kind].run)
        return fail(status, CODE_INVALID, "a StorageRequest has the unknown kind %zu", kind);
    const struct storage_handler *handler = &handlers[kind];

    if ((handler->needs & NEEDS_CLAIMED_NAME) &&
        (args->checkpoint == 0 || args->checkpoint > MAX_CHECKPOINT_ID || args->writer == 0))
        return fail(status, CODE_INVALID,
                    "a StorageRequest that writes needs the name that BEGIN claimed");
    if (((handler->needs & NEEDS_JOB) || *args->job) &&
        !name_check("job", args->job, MAX_JOB_NAME_BYTES, status))
        return false;

    request->catalog = catalog_of(args->job);
    bool ok = true;
    if (handler->needs & NEEDS_CATALOG)
        ok = catalog_load(&request->catalog, &request->blobs, status);
    if (ok)
        ok = handler->run(request, status);
    catalog_free(&request->catalog);
    return ok;
}
