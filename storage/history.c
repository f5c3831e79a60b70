#include "storage/history.h"

static bool is_version_1(const struct summary *summary)
{
    return summary->lineage->writer == 0;
}

bool history_includes(const struct summary *summary, struct checkpoint_name name)
{
    uint64_t id = summary->written_id ? summary->written_id : summary->name.id;
    return name.id < summary->name.id &&
           lineage_includes(summary->lineage, id, name.id, name.writer);
}

bool history_descends(const struct summary *later, const struct summary *earlier)
{
    return !is_version_1(later) && later->lineage->history == earlier->lineage->history &&
           history_includes(later, earlier->name);
}

bool history_ends_at(struct summaries all, const struct summary *summary)
{
    for (const struct summary *later = summary + 1; later < all.items + all.count; later++)
        if (history_descends(later, summary))
            return false;
    return true;
}

/* ---- The order in which a resume tries checkpoints */

enum {
    RANK_KEYS = 5,
};

/* Ranks are compared key by key, and the checkpoint with the greater rank is tried first. */
struct resume_rank {
    uint64_t keys[RANK_KEYS];
};

/* Returns whether the lineage `own`, which may be NULL, goes on from the checkpoint. */
static bool is_own(const struct summary *summary, const Wire__Lineage *own)
{
    return own && summary->lineage->history == own->history &&
           lineage_includes(own, UINT64_MAX, summary->name.id, summary->name.writer);
}

/* Returns the step by which a checkpoint is ranked. Version 1 records no restores, so of its
 * checkpoints the newest must win, even at a lower step. One of them therefore counts as no further
 * on than any newer one, or than anything that goes on from a newer one. */
static uint64_t step_reached(struct summaries all, const struct summary *summary)
{
    uint64_t step = summary->step;
    if (!is_version_1(summary))
        return step;
    for (const struct summary *later = summary + 1; later < all.items + all.count; later++)
        if (history_includes(later, summary->name) && later->step < step)
            step = later->step;
    return step;
}

/* Returns the id of the last restore on the checkpoint's line. That is capped at its own id, so
 * that a checkpoint which was copied to a lower id cannot outrank the restores that follow it. */
static uint64_t last_restore(const struct summary *summary)
{
    uint64_t restore = summary->lineage->restore;
    return restore < summary->name.id ? restore : summary->name.id;
}

static struct resume_rank rank_of(struct summaries all, const struct summary *summary,
                                  const Wire__Lineage *own)
{
    return (struct resume_rank){{
        is_own(summary, own),       /* the lead's own line comes first */
        last_restore(summary),      /* then the branch that the latest restore chose */
        step_reached(all, summary), /* then the state that got furthest */
        summary->name.id,
        summary->name.writer,
    }};
}

static bool outranks(struct resume_rank a, struct resume_rank b)
{
    for (size_t i = 0; i < RANK_KEYS; i++)
        if (a.keys[i] != b.keys[i])
            return a.keys[i] > b.keys[i];
    return false;
}

/* Returns the checkpoint that decides which history is resumed, or NULL. Version 1 records no
 * histories, so its checkpoints do not decide, and are candidates whichever history is chosen. */
static const struct summary *best_with_a_history(struct summaries all)
{
    const struct summary *best = NULL;
    for (const struct summary *each = all.items; each < all.items + all.count; each++) {
        if (each->retired || is_version_1(each))
            continue;
        if (!best || outranks(rank_of(all, each, NULL), rank_of(all, best, NULL)))
            best = each;
    }
    return best;
}

const struct summary *history_choose(struct summaries all, struct resume resume)
{
    const struct summary *end = all.items + all.count;
    const struct summary *first = best_with_a_history(all);
    uint64_t history = first ? first->lineage->history : 0;
    if (resume.own)
        history = resume.own->history;

    /* Only checkpoints that rank below the limit are left to try. */
    struct resume_rank limit = {{UINT64_MAX}};
    for (const struct summary *each = all.items; each < end; each++)
        if (checkpoint_names_equal(each->name, resume.after))
            limit = rank_of(all, each, resume.own);

    const struct summary *best = NULL;
    struct resume_rank best_rank = {{0}};
    for (const struct summary *each = all.items; each < end; each++) {
        bool related = is_version_1(each) || each->lineage->history == history;
        if (!is_own(each, resume.own) && (each->retired || !related))
            continue;
        struct resume_rank rank = rank_of(all, each, resume.own);
        if (outranks(limit, rank) && outranks(rank, best_rank)) {
            best = each;
            best_rank = rank;
        }
    }
    return best;
}

const struct summary *history_find_unrelated(struct summaries all)
{
    const struct summary *first = best_with_a_history(all);
    if (!first)
        return NULL;
    for (size_t i = all.count; i-- > 0;) {
        const struct summary *each = &all.items[i];
        if (!each->retired && !is_version_1(each) &&
            each->lineage->history != first->lineage->history &&
            each->name.id > last_restore(first))
            return each;
    }
    return NULL;
}

/* ---- Branches and rivals, of which users are warned */

const struct summary *history_find_other_branch(struct summaries all, const struct summary *chosen)
{
    const struct summary *best = NULL;
    for (const struct summary *each = all.items; each < all.items + all.count; each++) {
        if (each == chosen || each->retired || each->lineage->history != chosen->lineage->history ||
            history_descends(chosen, each) || history_descends(each, chosen))
            continue;
        if (!best || outranks(rank_of(all, each, NULL), rank_of(all, best, NULL)))
            best = each;
    }
    return best;
}

const struct summary *history_find_rival(struct summaries all, const struct summary *saved)
{
    for (size_t i = all.count; i-- > 0;) {
        const struct summary *each = &all.items[i];
        if (!each->retired && each->name.writer != saved->name.writer &&
            each->name.id > lineage_parent(saved->lineage) && each->name.id > last_restore(saved))
            return each;
    }
    return NULL;
}
