/* Says what a job is waiting for and where its time goes: for status, for the log, and for the
 * errors of the trainers and readers that it keeps waiting. */
#pragma once

#include "server/lead/cluster.h"

struct job;
struct snapshot_pin;

/* Starts zeroed. */
struct job_times {
    /* These four are as in StepTimes, and cover the time up to `counted_ms`. */
    uint64_t computing_ms;
    uint64_t straggling_ms;
    uint64_t pushing_ms;
    uint64_t paused_ms;
    uint64_t counted_ms;

    uint64_t waiting_since_ms; /* 0 while the job keeps no member waiting */
    uint64_t warn_after_ms;    /* the length of wait at which the next warning is logged */
};

/* Writes whom the job is waiting for, or nothing if it has no members and no load. If it waits for
 * trainers, this lists their ranks too, and returns how many there are. */
size_t waiting_explain(const struct job *job, char text[static WAITING_TEXT_BYTES],
                       uint32_t ranks[static MAX_TRAINERS]);

/* Writes what a pin that has not been granted is waiting for. */
void waiting_explain_pin(const struct snapshot_pin *pin, char text[static WAITING_TEXT_BYTES]);

/* Writes what the job is loading or saving, or nothing if it is doing neither. */
void waiting_describe_activity(const struct job *job, char text[static WAITING_TEXT_BYTES]);

/* Books the time since the last call to what the job is doing now. */
void waiting_count_time(struct job *job);

/* Logs a long wait, and logs it again each time that it has doubled. */
void waiting_warn(struct job *job);

/* Ends the present wait, as a vote has ended or been given up. */
void waiting_restart(struct job *job);
