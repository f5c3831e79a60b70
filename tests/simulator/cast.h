/* The processes of a world, and what can be done to them. */
#pragma once

#include "common/shm/fd_passing.h"
#include "server/shared/storage.h"
#include "tests/simulator/reference.h"

/* ---- servers.c. A server that ends is replaced after a while. */

void servers_begin(void);
void servers_end(void);
struct process *server_process(uint32_t shard);

/* Each returns false if the server is not running. */
bool server_stop(uint32_t shard);
bool server_kill(uint32_t shard);

/* As fd_passing_send(). */
bool server_hand_over(const char *socket, const struct fd_passing *fd_passing,
                      struct status *status);

/* How many leads there have been. */
uint32_t servers_leads(void);

/* ---- trainers.c. So is a trainer. */

void trainers_begin(void);
void trainers_end(void);
struct process *trainer_process(uint32_t rank);

/* Each returns false if the rank has no trainer. */
bool trainers_kill(uint32_t rank);
bool trainers_interrupt(uint32_t rank);
bool trainers_usurp(uint32_t rank);

/* Kills them all, and starts another number. */
void trainers_resize(void);

/* The lead has ended a call of this process's, which need not be a trainer. */
void trainers_on_hang_up(struct process *process, const struct status *status);

/* Whether every rank holds a state of this round of the reference's, or of a later one. */
bool trainers_have_reached(size_t round);
bool trainers_have_left(void);

/* ---- callers.c */

void callers_begin(void);
void callers_end(void);

/* Returns false if every caller is busy. */
bool callers_start(enum event kind);
bool callers_are_idle(void);

/* The operator's answer to DATA_LOSS. */
void callers_delete_job(void);

/* ---- vault.c */

void vault_begin(void);
void vault_end(void);
struct storage vault_storage(struct process *user);
void vault_fail_soon(void);
void vault_fail_until(uint64_t until_ms);

/* Has another lead, which is frozen at the newest checkpoint's state, thaw later and save that.
 * False if there is no checkpoint, or there is such a lead already. */
bool vault_add_stale_lead(void);

/* Requires that a checkpoint which the job has gone back to is the right one. */
void vault_check_choice(uint64_t checkpoint);

/* Returns false if there is no checkpoint. */
bool vault_damage_newest(void);

/* The newest that is whole and not retired; 0 if there is none. */
uint64_t vault_newest(void);

/* Which of the reference's states a checkpoint has; NO_STATE unless it was committed. */
size_t vault_state(uint64_t checkpoint);

/* ---- faults.c */

void faults_begin(void);

/* Begins a few more faults, of the kinds that must cost trainers nothing. */
void faults_resume_gently(void);

/* Comes between any two polls. */
void faults_turn(void);

/* NEVER until the last fault has been made; then when the last freeze or partition ends. */
uint64_t faults_calm_ms(void);

/* Whether anything has happened that may send the job back to an earlier state. */
bool faults_may_lose_steps(void);

/* How many rounds the job has been through since the last fault, or since the calm. */
size_t faults_lull(void);
