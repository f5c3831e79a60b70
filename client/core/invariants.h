/* Says which states of a trainer and its parts may occur together.
 *
 * The invariants are checked after each poll, in release builds too. Nothing that a peer sends can
 * break one, so a broken invariant is always a bug here. It ends the trainer with an internal
 * error, and the trainer then pushes, stores and saves nothing more. */
#pragma once

struct trainer;

/* Returns NULL if every invariant holds. Otherwise it returns the first that does not, as a
 * sentence that should have been true. The text lasts as long as the trainer. The cost is
 * O(shards). */
const char *trainer_broken_invariant(const struct trainer *trainer);
