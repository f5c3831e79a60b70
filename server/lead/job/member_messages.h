/* Handles what a job's members send on their control streams, after their Join. */
#pragma once

#include "server/lead/job/job.h"

/* Takes at most one message from each member, and checks each member's lease. A member that breaks
 * the protocol, leaves or is found dead is removed. Returns whether there was any message. */
bool member_messages_poll(struct job *job);
