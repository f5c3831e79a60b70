#include "server/core/lead/chore.h"

#include "common/text.h"
#include "common/walk.h"

enum {
    STALL_MS = 600000
};

void chore_begin(struct chore *chore, const struct cluster *cluster, const Wire__Record *record)
{
    struct walk walk = walk_of(record);
    walk_start(&walk);
    *chore = (struct chore){
        .id = cluster_draw(cluster), .heard_ms = cluster->now_ms, .total_bytes = walk_bytes(walk)};
}

bool chore_hear(struct chore *chore, const struct cluster *cluster, uint32_t shard,
                const Wire__Headway *headway)
{
    if (!chore->id || headway->id != chore->id)
        return false;
    chore->heard_ms = cluster->now_ms;
    chore->bytes[shard] = headway->bytes;
    if (headway->error && chore->failure.code == CODE_OK)
        status_from_shard(&chore->failure, shard, headway->error);
    return headway->finished && roll_add(&chore->finished, shard);
}

bool chore_check_stall(struct chore *chore, const struct cluster *cluster)
{
    if (cluster->now_ms - chore->heard_ms < STALL_MS)
        return true;
    char late[WAITING_TEXT_BYTES];
    cluster_name_absent(cluster, &chore->finished, late, sizeof late);
    return fail(&chore->failure, CODE_DEADLINE,
                "%s made no headway in %d s; check the storage and the network", late,
                STALL_MS / 1000);
}

void chore_describe(const struct chore *chore, const struct cluster *cluster, char *text,
                    size_t size)
{
    uint64_t bytes = 0;
    for (uint32_t shard = 0; shard < cluster->setup.shards; shard++)
        bytes += chore->bytes[shard];
    text_append(text, size, ": %s of %s", text_bytes(bytes).text,
                text_bytes(chore->total_bytes).text);
    if (chore->finished.count == cluster->setup.shards)
        return;
    char late[WAITING_TEXT_BYTES];
    cluster_name_absent(cluster, &chore->finished, late, sizeof late);
    text_append(text, size, ", waiting for %s", late);
}
