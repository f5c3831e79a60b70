#include "common/model/shard_layout.h"

#include <stdlib.h>

/* Cuts a shard's runs into ranges and buckets. It makes two passes: the first only counts them,
 * while the layout's arrays are NULL, and the second fills the arrays. */
struct bucketer {
    struct shard_layout *layout;
    uint64_t bucket_elements;
    uint64_t room; /* elements that the last bucket can still take */
};

static void cut_run(struct bucketer *bucketer, uint32_t tensor, uint64_t first, uint64_t end)
{
    struct shard_layout *layout = bucketer->layout;
    while (first < end) {
        if (bucketer->room == 0) {
            if (layout->buckets)
                layout->buckets[layout->bucket_count] = layout->range_count;
            layout->bucket_count++;
            bucketer->room = bucketer->bucket_elements;
        }
        uint64_t count = end - first < bucketer->room ? end - first : bucketer->room;
        if (layout->ranges)
            layout->ranges[layout->range_count] =
                (struct tensor_range){tensor, (uint32_t)count, first, layout->bucket_count - 1};
        layout->range_count++;
        /* A short chunk takes the room of a whole one, which bounds the ranges in a bucket. */
        bucketer->room -= chunk_round_up(count);
        first += count;
    }
}

static void cut(struct shard_layout *layout, const Wire__Map *map, uint32_t shard)
{
    struct bucketer bucketer = {layout, map->bucket_elements, 0};
    layout->range_count = 0;
    layout->bucket_count = 0;
    Wire__Run *const *run = map->runs;
    for (uint32_t tensor = 0; tensor < layout->model->count; tensor++) {
        for (uint64_t first = 0; first < layout->model->tensors[tensor]->elements; run++) {
            if ((*run)->shard == shard)
                cut_run(&bucketer, tensor, first, first + (*run)->elements);
            first += (*run)->elements;
        }
    }
}

bool shard_layout_make(struct shard_layout *layout, const struct model *model, const Wire__Map *map,
                       uint32_t shard, struct status *status)
{
    *layout = (struct shard_layout){.model = model};
    cut(layout, map, shard);
    layout->ranges = calloc(layout->range_count + 1, sizeof *layout->ranges);
    layout->buckets = calloc(layout->bucket_count + 1, sizeof *layout->buckets);
    if (!layout->ranges || !layout->buckets)
        return fail_memory(status);
    cut(layout, map, shard);
    layout->buckets[layout->bucket_count] = layout->range_count;
    return true;
}

void shard_layout_free(struct shard_layout *layout)
{
    free(layout->ranges);
    free(layout->buckets);
    *layout = (struct shard_layout){0};
}
