/* Keeps a trainer in the team that the lead has named for it, and tells the lead if the team fails.
 * The failure of a team never fails the trainer. */
#pragma once

#include "client/core/trainer_state.h"

/* Returns whether the trainer's team, or its lack of one, is what the open round says. */
bool trainer_team_is_current(const struct trainer *trainer);

bool trainer_team_is_broken(const struct trainer *trainer);

/* Frees the trainer's team, and begins to form the one that the open round names, if any. */
void trainer_team_replace(struct trainer *trainer);

void trainer_team_on_rendezvous(struct trainer *trainer, const Wire__Rendezvous *rendezvous,
                                uint64_t now_ms);

/* Polls the team. Returns true if the team is sound and idle, or if the trainer is in no team. */
bool trainer_team_poll(struct trainer *trainer, uint64_t now_ms, bool *active);

/* Breaks the team, and reports `failure` to the lead. The lead then opens another attempt, in which
 * each member pushes for itself. */
void trainer_team_give_up(struct trainer *trainer, const struct status *failure);
