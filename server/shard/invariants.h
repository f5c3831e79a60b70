/* The invariants of a partition, written as code: which states may occur together, what a vote
 * requires, and what applying a decision requires.
 *
 * Every build checks them after each poll in which the partition did anything. A check takes time
 * in proportion to the number of members, whatever the model's size.
 *
 * A broken invariant is a bug in the shard. Each one holds whatever trainers, readers or the lead
 * send, so a rule that only a peer can keep does not belong here. The shard frees a partition that
 * has broken one, so that no save or reader gets its state, and the lead fails the job. */
#pragma once

struct partition;
struct round;

/* Returns NULL if all invariants hold. Otherwise returns the first that does not, as a sentence
 * that should have been true. */
const char *partition_broken_invariant(const struct partition *partition);

/* Checks only the round's invariants, in the same way. The round calls this itself before it votes
 * and before it changes the state. */
const char *round_broken_invariant(const struct round *round);
