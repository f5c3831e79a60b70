/* Makes a command's calls, either to the lead or, with --checkpoint-storage, straight to the
 * storage.
 *
 * --timeout limits how long the lead may be silent, not how long the work may take. While a call is
 * quiet, a second call asks the lead for its status, which shows both that the lead is alive and
 * how far the work has got. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "common/grpc/rpc.h"
#include "stepwell/v1/training.pb-c.h"

/* The lead or the storage that a command calls. An endpoint has one call at a time. */
struct cli_endpoint {
    const struct arguments *arguments;
    struct credentials credentials;
    struct rpc *rpc;
    struct storage_service *service; /* used in place of `rpc` with --checkpoint-storage */
    struct progress_bar bar;

    struct link *link;  /* the current call */
    uint64_t heard_ms;  /* when the lead last answered, or the present wait began */
    struct link *probe; /* a GetStatus call */
    uint64_t probed_ms; /* when the oldest unanswered probe began, or 0 */
};

/* Opens the endpoint that the arguments name. The caller closes it even if this fails. */
bool endpoint_open(struct cli_endpoint *endpoint, const struct arguments *arguments,
                   struct status *status);
void endpoint_close(struct cli_endpoint *endpoint);

/* These start a call, and cancel the one before it. Use call_storage() if the endpoint has a
 * `service`, and otherwise call_lead(). */
bool call_lead(struct cli_endpoint *endpoint, const struct rpc_method *method,
               const ProtobufCMessage *request, struct status *status);
bool call_storage(struct cli_endpoint *endpoint, const Wire__StorageRequest *request,
                  struct status *status);

/* Waits for the next answer, which the caller frees. The answer is NULL if the call has ended
 * successfully. An error from the lead is prefixed with the lead's address. */
bool call_next(struct cli_endpoint *endpoint, struct message **answer, struct status *status);

/* As call_next(), but fails if the call ends instead. Returns NULL on failure. */
struct message *call_expect(struct cli_endpoint *endpoint, struct status *status);

/* Connects to the lead, makes a call that has one answer, and disconnects. The progress bar shows
 * `activity` meanwhile. Returns the answer for the caller to free, or NULL on failure. */
struct message *call_lead_once(const struct arguments *arguments, const char *activity,
                               const struct rpc_method *method, const ProtobufCMessage *request,
                               struct status *status);
