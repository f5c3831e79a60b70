/* The handler for each kind of storage request. storage_request_run() calls them on the request's
 * own thread, once it has checked the arguments. A handler's result becomes the status with which
 * the caller's link ends. */
#pragma once

#include "storage/storage_request.h"

/* commit.c */
bool storage_on_begin(struct storage_request *request, struct status *status);
bool storage_on_commit(struct storage_request *request, struct status *status);
bool storage_on_abandon(struct storage_request *request, struct status *status);

/* shard_write.c */
bool storage_on_write(struct storage_request *request, struct status *status);

/* open.c */
bool storage_on_open(struct storage_request *request, struct status *status);

/* shard_read.c */
bool storage_on_read(struct storage_request *request, struct status *status);

/* list.c, for both LIST and VERIFY */
bool storage_on_list(struct storage_request *request, struct status *status);

/* delete.c */
bool storage_on_retire(struct storage_request *request, struct status *status);
bool storage_on_delete(struct storage_request *request, struct status *status);

/* probe.c */
bool storage_on_check(struct storage_request *request, struct status *status);
bool storage_on_probe(struct storage_request *request, struct status *status);
bool storage_on_identify(struct storage_request *request, struct status *status);
