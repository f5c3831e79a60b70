/* Renews a member's lease from a thread and a connection of its own, so that nothing the trainer
 * does, or waits for, can make it look dead. */
#pragma once

#include <stdint.h>

#include "common/grpc/credentials.h"

struct lease;

/* `address` is the lead's. What these point to must outlive the lease. */
struct lease *lease_start(const char *address, const struct credentials *credentials,
                          const char *job, uint64_t member, uint64_t period_ms,
                          struct status *status);

/* NULL is allowed. */
void lease_stop(struct lease *lease);
