/* A command's calls: to the lead or, with --checkpoint-storage, straight to the storage.
 *
 * --timeout bounds silence, not the length of the work. While a call to the lead is quiet, the lead
 * is asked for its status, which shows both that it lives and how far it is. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "common/grpc/rpc.h"
#include "stepwell/v1/training.pb-c.h"

/* Whom a command calls. It has one call at a time. */
struct source {
    const struct arguments *arguments;
    struct credentials credentials;
    struct rpc *rpc;
    struct storage_service *service; /* if there is no `rpc` */
    struct progress_bar bar;

    struct link *link;
    uint64_t heard_ms;
    struct link *probe; /* a GetStatus call */
    uint64_t probed_ms; /* when the oldest unanswered one began, or 0 */
};

/* Close it even if this fails. */
bool source_open(struct source *source, const struct arguments *arguments, struct status *status);
void source_close(struct source *source);

/* Each cancels the call before it. Use the one that suits the source. */
bool call_lead(struct source *source, const struct rpc_method *method,
               const ProtobufCMessage *request, struct status *status);
bool call_storage(struct source *source, const Wire__StorageRequest *request,
                  struct status *status);

/* Waits for the next answer, which the caller frees; NULL if the call has ended well. An error from
 * the lead names the endpoint. */
bool call_next(struct source *source, struct message **answer, struct status *status);

/* As call_next(), where the call must not end yet. NULL on failure. */
struct message *call_expect(struct source *source, struct status *status);

/* All of a call to the lead that has one answer. `doing` is for the meter. */
struct message *ask(const struct arguments *arguments, const char *doing,
                    const struct rpc_method *method, const ProtobufCMessage *request,
                    struct status *status);
