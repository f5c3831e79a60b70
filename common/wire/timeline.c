/* Writes a timeline. The file is a JSON array with an event on each line and no closing bracket,
 * which the format allows, so it can be read at any time and nobody has to be its last writer.
 *
 * The viewers group threads by process. Here the "process" is one epoch of a job and the "threads"
 * are its trainers and shards, so that a job's rows lie together whichever machines wrote them.
 *
 * Writers take no lock, since one that froze would then stall the rest. Each adds whole lines with
 * one write in append mode. */
#include "common/wire/timeline.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <jansson.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "common/base/limits.h"
#include "common/base/system.h"
#include "common/base/text.h"

#define HEADER "[\n"
#define EVENT_START "{\"ph\":"

enum {
    MAX_FILE_MIB = 256,
    /* JSON may need six bytes to escape one byte of a job's name. */
    LINE_BYTES = 6 * MAX_JOB_NAME_BYTES + 256,
    BUFFER_BYTES = 16 * LINE_BYTES,
};

static const struct {
    const char *name;
    /* The phase ends when a message arrives, so the poll in which it ends is counted as part of the
     * next phase. */
    bool waits;
} PHASES[] = {
    [TRACE_COMPUTING] = {"computing", false},     [TRACE_JOINING] = {"joining", true},
    [TRACE_RENDEZVOUSING] = {"mustering", true},  [TRACE_PLANNING] = {"planning", true},
    [TRACE_REDUCING] = {"reducing", false},       [TRACE_PUSHING] = {"pushing", false},
    [TRACE_WAITING] = {"waiting", true},          [TRACE_COLLECTING] = {"collecting", false},
    [TRACE_ALL_GATHERING] = {"spreading", false}, [TRACE_GATHERING] = {"gathering", true},
    [TRACE_MEASURING] = {"measuring", false},     [TRACE_VOTED] = {"voted", true},
    [TRACE_APPLYING] = {"applying", false},
};

/* One job's row in the viewer. A row always has two spans open: a round, and a phase within that
 * round. */
struct timeline_row {
    LIST_ENTRY(timeline_row) entry;
    char *job;   /* as a JSON string */
    uint32_t id; /* random, so that a replacement does not inherit spans that were never ended */
    struct round_id round_id;
    enum trace_phase phase;
    uint64_t began_us; /* when the current phase began */
    bool noted;        /* the running timeline_note() has seen this job */
};

struct timeline {
    int file; /* -1 once it has stopped */
    char path[PATH_MAX];
    enum timeline_role role;
    uint32_t index;
    struct log log;
    LIST_HEAD(, timeline_row) rows;
    uint64_t noted_us;
    bool round_ended; /* since the last write */
    size_t used;
    char buffer[BUFFER_BYTES];
};

/* ---- The file */

/* Checks that the file is a timeline, writes its header if it is empty, and switches to append
 * mode. Writers that find it empty at the same time all put the same header in the same place, so
 * none of them can append before the header is there. Returns NULL, or what is wrong. */
static const char *prepare_file(int file)
{
    struct stat info;
    if (fstat(file, &info) != 0 || !S_ISREG(info.st_mode))
        return "it is not a plain file";
    char start[sizeof HEADER EVENT_START - 1];
    ssize_t size = pread(file, start, sizeof start, 0);
    if (size < 0)
        return strerror(errno);
    if (memcmp(start, HEADER EVENT_START, (size_t)size) != 0)
        return "it holds something other than a timeline";
    if ((size_t)size < strlen(HEADER) && pwrite(file, HEADER, strlen(HEADER), 0) < 0)
        return strerror(errno);
    return fcntl(file, F_SETFL, O_APPEND) == 0 ? NULL : strerror(errno);
}

static void stop(struct timeline *timeline, const char *reason)
{
    log_line(&timeline->log, LOG_WARNING, "the timeline in %s ends here: %s", timeline->path,
             reason);
    close(timeline->file);
    timeline->file = -1;
}

static void append(struct timeline *timeline, size_t size)
{
    off_t end = lseek(timeline->file, 0, SEEK_END);
    if (end + (off_t)size > (off_t)MAX_FILE_MIB << 20) {
        char reason[96];
        text_format(reason, sizeof reason,
                    "it has reached its limit of %d MiB; move it away before the next run",
                    MAX_FILE_MIB);
        stop(timeline, reason);
        return;
    }
    ssize_t written = write(timeline->file, timeline->buffer, size);
    if (written < 0) {
        stop(timeline, strerror(errno));
    } else if ((size_t)written < size) {
        /* Half a line would make the whole file unreadable. */
        bool truncated =
            ftruncate(timeline->file, lseek(timeline->file, 0, SEEK_CUR) - written) == 0;
        stop(timeline, truncated ? "there is no room for more" : "its last line is cut short");
    }
}

static void flush(struct timeline *timeline)
{
    if (timeline->file >= 0 && timeline->used > 0)
        append(timeline, timeline->used);
    timeline->used = 0;
    timeline->round_ended = false;
}

/* ---- Events */

/* Buffers one event. `format` gives the fields that follow the ones which identify the row. */
__attribute__((format(printf, 4, 5))) static void add_event(struct timeline *timeline,
                                                            const struct timeline_row *row,
                                                            char kind, const char *format, ...)
{
    if (BUFFER_BYTES - timeline->used < LINE_BYTES)
        flush(timeline);
    char fields[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(fields, sizeof fields, format, arguments);
    va_end(arguments);
    char *line = timeline->buffer + timeline->used;
    text_format(line, LINE_BYTES, EVENT_START "\"%c\",\"pid\":%" PRIu64 ",\"tid\":%u,%s},\n", kind,
                row->round_id.epoch % INT32_MAX + 1, row->id, fields);
    timeline->used += strlen(line);
}

static void begin_span(struct timeline *timeline, const struct timeline_row *row, const char *name)
{
    add_event(timeline, row, 'B',
              "\"ts\":%" PRIu64 ",\"name\":\"%s\",\"args\":{\"job\":%s,\"step\":%" PRIu64
              ",\"attempt\":%" PRIu64 "}",
              row->began_us, name, row->job, row->round_id.step, row->round_id.attempt);
}

static void begin_round(struct timeline *timeline, struct timeline_row *row,
                        struct round_id round_id)
{
    char name[32];
    text_format(name, sizeof name, "step %" PRIu64, round_id.step);
    row->round_id = round_id;
    begin_span(timeline, row, name);
}

static void begin_phase(struct timeline *timeline, struct timeline_row *row, enum trace_phase phase)
{
    row->phase = phase;
    begin_span(timeline, row, PHASES[phase].name);
}

/* Ends the row's phase. The viewers sort by time, so a span must last at least a microsecond, even
 * if the clock is set back. */
static void end_phase(struct timeline *timeline, struct timeline_row *row, uint64_t time_us)
{
    row->began_us = time_us > row->began_us ? time_us : row->began_us + 1;
    add_event(timeline, row, 'E', "\"ts\":%" PRIu64, row->began_us);
}

static void end_round(struct timeline *timeline, const struct timeline_row *row)
{
    add_event(timeline, row, 'E', "\"ts\":%" PRIu64, row->began_us);
    timeline->round_ended = true;
}

/* ---- Rows */

static void label_row(struct timeline *timeline, const struct timeline_row *row)
{
    bool shard = timeline->role == TIMELINE_SHARD;
    add_event(timeline, row, 'M', "\"name\":\"process_name\",\"args\":{\"name\":%s}", row->job);
    add_event(timeline, row, 'M', "\"name\":\"thread_name\",\"args\":{\"name\":\"%s %u\"}",
              shard ? "shard" : "trainer", timeline->index);
    add_event(timeline, row, 'M', "\"name\":\"thread_sort_index\",\"args\":{\"sort_index\":%u}",
              (shard ? MAX_TRAINERS : 0) + timeline->index);
}

static void add_row(struct timeline *timeline, const struct trace_state *trace, uint64_t now_us)
{
    json_t *name = json_string(trace->job);
    char *job = json_dumps(name, JSON_ENCODE_ANY);
    json_decref(name);
    struct timeline_row *row = job ? malloc(sizeof *row) : NULL;
    if (!row) {
        free(job);
        stop(timeline, "out of memory");
        return;
    }
    *row = (struct timeline_row){.job = job,
                                 .id = (uint32_t)(system_random(NULL) % INT32_MAX) + 1,
                                 .round_id = trace->round_id,
                                 .began_us = now_us,
                                 .noted = true};
    LIST_INSERT_HEAD(&timeline->rows, row, entry);
    label_row(timeline, row);
    begin_round(timeline, row, trace->round_id);
    begin_phase(timeline, row, trace->phase);
}

static void remove_row(struct timeline *timeline, struct timeline_row *row, uint64_t now_us)
{
    end_phase(timeline, row, now_us);
    end_round(timeline, row);
    LIST_REMOVE(row, entry);
    free(row->job);
    free(row);
}

static void advance_row(struct timeline *timeline, struct timeline_row *row,
                        const struct trace_state *trace, uint64_t now_us)
{
    row->noted = true;
    bool same_round = round_id_equal(row->round_id, trace->round_id);
    if (same_round && row->phase == trace->phase)
        return;
    /* A small model's weights are all collected in the poll that receives the decision, so the core
     * never reports that phase. */
    if (row->phase == TRACE_WAITING && trace->phase == TRACE_COMPUTING && !same_round) {
        end_phase(timeline, row, timeline->noted_us);
        begin_phase(timeline, row, TRACE_COLLECTING);
    }
    end_phase(timeline, row, PHASES[row->phase].waits ? timeline->noted_us : now_us);
    if (!same_round) {
        end_round(timeline, row);
        begin_round(timeline, row, trace->round_id);
    }
    begin_phase(timeline, row, trace->phase);
}

static struct timeline_row *find_row(const struct timeline *timeline, uint64_t epoch)
{
    struct timeline_row *row;
    LIST_FOREACH (row, &timeline->rows, entry)
        if (row->round_id.epoch == epoch)
            return row;
    return NULL;
}

/* ---- The timeline */

struct timeline *timeline_open(const char *path, enum timeline_role role, uint32_t index,
                               struct log log, struct status *status)
{
    struct timeline *timeline = calloc(1, sizeof *timeline);
    if (!timeline) {
        status_set_memory(status);
        return NULL;
    }
    text_format(timeline->path, sizeof timeline->path, "%s", path);
    timeline->role = role;
    timeline->index = index;
    timeline->log = log;
    timeline->file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
    const char *fault = timeline->file < 0 ? strerror(errno) : prepare_file(timeline->file);
    if (!fault)
        return timeline;
    status_set(status, CODE_INVALID,
               "cannot write a timeline to %s: %s; give %sSTEPWELL_TIMELINE a new file in a folder "
               "that can be written",
               path, fault, role == TIMELINE_SHARD ? "--timeline or " : "");
    timeline_close(timeline);
    return NULL;
}

/* Returns the time of day, which is the one clock that machines share. */
static uint64_t wall_clock_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

void timeline_note(struct timeline *timeline, const struct trace_state *states, size_t count)
{
    uint64_t now_us = wall_clock_us();
    for (size_t i = 0; i < count && timeline->file >= 0; i++) {
        struct timeline_row *row = find_row(timeline, states[i].round_id.epoch);
        if (row)
            advance_row(timeline, row, &states[i], now_us);
        else if (states[i].round_id.epoch)
            add_row(timeline, &states[i], now_us);
    }
    for (struct timeline_row *row = LIST_FIRST(&timeline->rows), *next; row; row = next) {
        next = LIST_NEXT(row, entry);
        if (row->noted)
            row->noted = false;
        else
            remove_row(timeline, row, now_us);
    }
    timeline->noted_us = now_us;
    if (timeline->round_ended)
        flush(timeline);
}

void timeline_close(struct timeline *timeline)
{
    if (!timeline)
        return;
    timeline_note(timeline, NULL, 0);
    if (timeline->file >= 0)
        close(timeline->file);
    free(timeline);
}
