/* NCCL, loaded at run time, as a collective.
 *
 * The communicator is non-blocking, the only kind that can be aborted once a peer has died. NCCL
 * hands each call on one to a thread of its own, which connects to the peers if it must and then
 * launches the kernel. So the work is on the stream only when the communicator is no longer "in
 * progress", whatever the call itself returned. */
#include "client/nccl.h"

#ifdef STEPWELL_HAS_NCCL

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include <nccl.h>

#include "common/base/text.h"

enum {
    OLDEST_VERSION = NCCL_VERSION(2, 14, 0),
    /* Of the loader's or NCCL's words, so that ours, which hold the remedy, still fit in status. */
    QUOTE_BYTES = 100,
};

_Static_assert(sizeof(struct rendezvous) == sizeof(ncclUniqueId), "a rendezvous is NCCL's id");

/* X(NCCL's name, ours) */
#define FUNCTIONS(X)                          \
    X(ncclGetUniqueId, get_unique_id)         \
    X(ncclCommInitRankConfig, init_rank)      \
    X(ncclReduceScatter, reduce_scatter)      \
    X(ncclAllGather, all_gather)              \
    X(ncclCommGetAsyncError, get_async_error) \
    X(ncclCommAbort, abort)                   \
    X(ncclGetErrorString, get_error_string)   \
    X(ncclGetLastError, get_last_error)

struct nccl {
    struct collective collective;
#define DECLARE(theirs, ours) __typeof__(theirs) *(ours);
    FUNCTIONS(DECLARE)
#undef DECLARE
    ncclComm_t communicator; /* NULL with no team; NCCL's thread may read it while one forms */
    const char *activity;    /* of the last call, to name in an error that comes later */
};

static struct nccl *nccl_of(struct collective *collective)
{
    return (struct nccl *)collective;
}

/* Returns whether the result is a success, or may yet be one. */
static bool check(const struct nccl *nccl, ncclResult_t result, struct status *status)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return true;
    /* The code says little. The last warning says more, where NCCL gave one. */
    const char *warning = nccl->get_last_error(nccl->communicator);
    char cause[QUOTE_BYTES];
    text_escape(cause, sizeof cause,
                warning && *warning ? warning : nccl->get_error_string(result));
    return fail(status, CODE_UNAVAILABLE,
                "NCCL failed to %s (error %d: %s); NCCL_DEBUG=WARN shows more", nccl->activity,
                (int)result, cause);
}

static bool invite(struct collective *collective, struct rendezvous *rendezvous,
                   struct status *status)
{
    struct nccl *nccl = nccl_of(collective);
    ncclUniqueId id;
    nccl->activity = "open a rendezvous";
    if (!check(nccl, nccl->get_unique_id(&id), status))
        return false;
    memcpy(rendezvous, &id, sizeof id);
    return true;
}

static bool form(struct collective *collective, const struct rendezvous *rendezvous, uint32_t size,
                 uint32_t index, struct status *status)
{
    struct nccl *nccl = nccl_of(collective);
    ncclUniqueId id;
    memcpy(&id, rendezvous, sizeof id);
    /* It carries this header's size and version. An older NCCL reads only the fields that it knows,
     * and a newer one supplies the rest. */
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    nccl->activity = "form a team";
    return check(nccl, nccl->init_rank(&nccl->communicator, (int)size, id, (int)index, &config),
                 status);
}

/* On NCCL's thread this handle would mean that thread's stream, which orders nothing of ours. */
static bool check_stream(void *stream, struct status *status)
{
    return stream != cudaStreamPerThread ||
           fail(status, CODE_UNSUPPORTED,
                "NCCL cannot launch on cudaStreamPerThread; pass a stream from cudaStreamCreate");
}

static bool reduce_scatter(struct collective *collective, const float *send, float *receive,
                           uint64_t count, void *stream, struct status *status)
{
    struct nccl *nccl = nccl_of(collective);
    nccl->activity = "sum gradients";
    return check_stream(stream, status) &&
           check(nccl,
                 nccl->reduce_scatter(send, receive, count, ncclFloat32, ncclSum,
                                      nccl->communicator, stream),
                 status);
}

static bool all_gather(struct collective *collective, const void *send, void *receive,
                       uint64_t bytes, void *stream, struct status *status)
{
    struct nccl *nccl = nccl_of(collective);
    nccl->activity = "spread weights";
    return check_stream(stream, status) &&
           check(nccl,
                 nccl->all_gather(send, receive, bytes, ncclUint8, nccl->communicator, stream),
                 status);
}

static enum device_progress progress(struct collective *collective, struct status *status)
{
    struct nccl *nccl = nccl_of(collective);
    ncclResult_t state = ncclSuccess;
    if (!check(nccl, nccl->get_async_error(nccl->communicator, &state), status) ||
        !check(nccl, state, status))
        return DEVICE_BROKEN;
    return state == ncclInProgress ? DEVICE_WORKING : DEVICE_REACHED;
}

/* This waits for NCCL's threads, which on a few topologies wait for a frozen peer, and, since it
 * frees memory, for the whole GPU. It also calls cudaSetDevice, which is harmless only while the
 * device is borrowed. The communicator is gone whatever it returns. */
static void abort_team(struct collective *collective)
{
    struct nccl *nccl = nccl_of(collective);
    if (nccl->communicator)
        nccl->abort(nccl->communicator);
    nccl->communicator = NULL;
}

/* The library stays loaded, since a rendezvous that nobody came to leaves a thread in it. */
static void close_nccl(struct collective *collective)
{
    abort_team(collective);
    free(collective);
}

static const struct collective_ops OPS = {
    .invite = invite,
    .form = form,
    .reduce_scatter = reduce_scatter,
    .all_gather = all_gather,
    .progress = progress,
    .abort = abort_team,
    .close = close_nccl,
};

/* ---- Loading */

/* NCCL lets these variables override what a program asks for. */
static bool check_environment(struct status *status)
{
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strtol(blocking, NULL, 0) == 1)
        return fail(status, CODE_UNSUPPORTED,
                    "NCCL_COMM_BLOCKING=1 would let a dead trainer hang the others; unset it");
    if (getenv("NCCL_COMM_ID"))
        return fail(status, CODE_UNSUPPORTED,
                    "NCCL_COMM_ID would make every team meet at one address; unset it");
    return true;
}

static void *load(struct status *status)
{
    const char *name = getenv("STEPWELL_NCCL_LIBRARY");
    if (!name || !*name)
        name = "libnccl.so.2";
    if (strcmp(name, "none") == 0) {
        status_set(status, CODE_UNSUPPORTED, "STEPWELL_NCCL_LIBRARY is none");
        return NULL;
    }
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (!library)
        library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library)
        return library;
    char cause[QUOTE_BYTES];
    text_escape(cause, sizeof cause, dlerror());
    status_set(status, CODE_UNSUPPORTED,
               "cannot load NCCL (%s); install it, or set STEPWELL_NCCL_LIBRARY to its path",
               cause);
    return NULL;
}

/* `function` points to a function pointer, which ISO C will not cast from dlsym's answer. */
static bool find(void *library, const char *name, void *function, struct status *status)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address ||
           fail(status, CODE_UNSUPPORTED,
                "the library loaded as NCCL has no %s; set STEPWELL_NCCL_LIBRARY to NCCL's path",
                name);
}

static bool check_version(void *library, struct status *status)
{
    __typeof__(ncclGetVersion) *get_version;
    if (!find(library, "ncclGetVersion", &get_version, status))
        return false;
    int version = 0;
    if (get_version(&version) == ncclSuccess && version >= OLDEST_VERSION)
        return true;
    int major_unit = version < 10000 ? 1000 : 10000; /* the code gained a digit in 2.9 */
    return fail(status, CODE_UNSUPPORTED,
                "NCCL %d.%d.%d cannot be aborted when a trainer dies; install 2.14 or newer",
                version / major_unit, version % major_unit / 100, version % 100);
}

static bool find_functions(struct nccl *nccl, void *library, struct status *status)
{
#define FIND(theirs, ours) find(library, #theirs, &nccl->ours, status) &&
    return FUNCTIONS(FIND) true;
#undef FIND
}

struct collective *nccl_open(struct status *status)
{
    struct nccl found = {.collective = {&OPS}};
    void *library = check_environment(status) ? load(status) : NULL;
    if (!library || !check_version(library, status) || !find_functions(&found, library, status))
        return NULL;
    struct nccl *nccl = malloc(sizeof *nccl);
    if (!nccl) {
        status_set_memory(status);
        return NULL;
    }
    *nccl = found;
    return &nccl->collective;
}

#else

struct collective *nccl_open(struct status *status)
{
    status_set(status, CODE_UNSUPPORTED,
               "Stepwell was built without NCCL; build it where nccl.h, 2.14 or newer, is found, "
               "or set NCCL_ROOT");
    return NULL;
}

#endif
