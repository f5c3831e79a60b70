/* What the simulator counts, so that a run of many seeds can show that each really happened. */
#pragma once

enum event {
    /* Disturbances that must cost trainers nothing. A stop is one only if there is a storage. */
    FAULT_BREAK,
    FAULT_STOP,
    FAULT_STOP_ALL,
    FAULT_READ,
    FAULT_CONSOLIDATE,
    FAULT_SAVE,
    FAULT_STATUS,
    /* Those that may cost an error, or steps. */
    FAULT_PARTITION,
    FAULT_FREEZE_TRAINER,
    FAULT_FREEZE_SERVER,
    FAULT_KILL_TRAINER,
    FAULT_INTERRUPT,
    FAULT_USURP,
    FAULT_RESIZE,
    FAULT_KILL_SHARD,
    FAULT_KILL_LEAD,
    FAULT_STORAGE,
    FAULT_DAMAGE,
    FAULT_RESTORE,
    FAULT_RESTORE_CHECKPOINT,
    /* What comes of them, and of the trainers' work. */
    SEEN_STEP,
    SEEN_SHORT_HANDED,
    SEEN_SKIP,
    SEEN_CLIP,
    SEEN_DISCARD,
    SEEN_ASSIGNMENT,
    SEEN_DECLINED,
    SEEN_LOAD,
    SEEN_RESTORE,
    SEEN_SAT_OUT,
    SEEN_ALL_OUT,
    SEEN_PUSH_AGAIN,
    SEEN_STALE,
    SEEN_REMINDER,
    SEEN_NO_ROOM,
    SEEN_REGION,
    SEEN_READ,
    SEEN_KEPT,
    SEEN_CHECKPOINT,
    SEEN_PARKED,
    SEEN_RELOAD,
    SEEN_ROLLBACK,
    SEEN_MOVED,
    SEEN_PUT_OUT,
    SEEN_REJOINED,
    SEEN_ABORTED,
    SEEN_TIMEOUT,
    SEEN_DATA_LOSS,
    SEEN_GENTLE_RUN,
    EVENTS,
};

enum {
    GENTLE_FAULTS = FAULT_PARTITION,
    FAULTS = SEEN_STEP,
};

extern const char *const EVENT_NAMES[EVENTS];
