/* Reads the shards' files of a checkpoint: for the READ request, and to verify them. */
#pragma once

#include "storage/stored.h"

/* Reads every byte of the shards' files, and checks it against the manifest, whose index must have
 * been read. An error names each damaged file. `*nonfinite` is as in Checkpoint. */
bool shard_files_verify(const struct stored_checkpoint *stored, const struct blob_store *blobs,
                        const struct manifest *manifest, bool *nonfinite, struct status *status);
