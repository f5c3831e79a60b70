#include "storage/layout.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/checksum.h"
#include "common/base/limits.h"
#include "common/base/text.h"

#define ID_FORMAT "%08" PRIu64
#define HEX_ID_FORMAT "%016" PRIx64
#define RETIRED_PREFIX "retired-"
#define CLAIM_PREFIX "begun-at-step-"
#define STORAGE_MARK_PREFIX ".storage-"
#define SHARD_PREFIX "shard-"
#define HASH_SEPARATOR "=="

enum {
    HASH_DIGITS = 32,
    /* A byte is escaped as "=XX". The usual '%' is unsafe, since some proxies in front of object
     * stores decode it once too often. */
    ESCAPE_BYTES = 3,
};

/* Returns whether a byte of a job's name may stand as it is. A dot may not at either end, where it
 * would hide the folder, lead out of the storage, or be dropped by Azure. */
static bool needs_no_escape(const char *job, size_t index)
{
    char letter = job[index];
    if (letter == '.')
        return index > 0 && job[index + 1];
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || letter == '_' || letter == '-';
}

struct label layout_job_folder(const char *job)
{
    struct label folder;
    char escaped[ESCAPE_BYTES * MAX_JOB_NAME_BYTES + 1] = "";
    /* A name that is too long is cut here, at the last character that leaves room for its hash. */
    size_t cut = 0;
    for (size_t i = 0; job[i]; i++) {
        bool starts_character = (job[i] & 0xc0) != 0x80;
        if (starts_character &&
            strlen(escaped) + strlen(HASH_SEPARATOR) + HASH_DIGITS < sizeof folder.text)
            cut = strlen(escaped);
        text_append(escaped, sizeof escaped, needs_no_escape(job, i) ? "%c" : "=%02X",
                    (unsigned char)job[i]);
    }
    if (strlen(escaped) >= sizeof folder.text) {
        XXH128_hash_t hash = XXH3_128bits(job, strlen(job));
        text_format(escaped + cut, sizeof escaped - cut, HASH_SEPARATOR "%016" PRIx64 "%016" PRIx64,
                    hash.high64, hash.low64);
    }
    text_format(folder.text, sizeof folder.text, "%s", escaped);
    return folder;
}

bool layout_parse_job(const char *folder, struct label *job)
{
    *job = (struct label){""};
    if (strlen(folder) >= sizeof job->text)
        return false;
    const char *separator = strstr(folder, HASH_SEPARATOR);
    const char *next = folder;
    for (char *to = job->text; *next && next != separator; to++) {
        if (*next == '=' && strspn(next + 1, "0123456789ABCDEF") >= 2) {
            *to = (char)strtol((char[]){next[1], next[2], '\0'}, NULL, 16);
            next += ESCAPE_BYTES;
        } else {
            *to = *next++;
        }
    }
    if (!job->text[0] || !text_is_utf8(job->text))
        return false;
    if (!separator)
        return strcmp(layout_job_folder(job->text).text, folder) == 0;
    const char *hash = separator + strlen(HASH_SEPARATOR);
    return strspn(hash, "0123456789abcdef") == HASH_DIGITS && !hash[HASH_DIGITS];
}

struct path layout_checkpoint(const char *job_folder, struct checkpoint_name name)
{
    struct path path;
    text_format(path.text, sizeof path.text, "%s%s" ID_FORMAT, job_folder, *job_folder ? "/" : "",
                name.id);
    if (name.writer)
        text_append(path.text, sizeof path.text, "-" HEX_ID_FORMAT, name.writer);
    return path;
}

struct path layout_join(const char *folder, const char *name)
{
    struct path path;
    text_format(path.text, sizeof path.text, "%s%s%s", folder, *folder ? "/" : "", name);
    return path;
}

struct label layout_shard_file(uint32_t shard)
{
    struct label name;
    text_format(name.text, sizeof name.text, SHARD_PREFIX "%u.safetensors", shard);
    return name;
}

struct label layout_retired_marker(uint64_t retired_id)
{
    struct label name;
    text_format(name.text, sizeof name.text, RETIRED_PREFIX ID_FORMAT, retired_id);
    return name;
}

struct label layout_claim(uint64_t step)
{
    struct label name;
    text_format(name.text, sizeof name.text, CLAIM_PREFIX "%" PRIu64, step);
    return name;
}

struct label layout_storage_mark(uint64_t storage_id)
{
    struct label name;
    text_format(name.text, sizeof name.text, STORAGE_MARK_PREFIX HEX_ID_FORMAT, storage_id);
    return name;
}

/* ---- Parsing. Each parser prints what it has read and compares that with the name, so that only
 * Stepwell's own spelling is accepted. */

/* Returns the number that follows `prefix`, or 0 if the name does not start with it. */
static uint64_t number_after(const char *prefix, const char *name, int base)
{
    size_t length = strlen(prefix);
    return strncmp(name, prefix, length) == 0 ? strtoull(name + length, NULL, base) : 0;
}

struct checkpoint_name layout_parse_checkpoint(const char *name)
{
    char *end;
    struct checkpoint_name parsed = {.id = strtoull(name, &end, 10)};
    parsed.writer = number_after("-", end, 16);
    if (parsed.id > MAX_CHECKPOINT_ID || strcmp(layout_checkpoint("", parsed).text, name) != 0)
        parsed.id = 0;
    return parsed;
}

uint64_t layout_parse_retired_marker(const char *name)
{
    uint64_t id = number_after(RETIRED_PREFIX, name, 10);
    return id <= MAX_CHECKPOINT_ID && strcmp(layout_retired_marker(id).text, name) == 0 ? id : 0;
}

uint64_t layout_parse_storage_mark(const char *name)
{
    uint64_t id = number_after(STORAGE_MARK_PREFIX, name, 16);
    return strcmp(layout_storage_mark(id).text, name) == 0 ? id : 0;
}

bool layout_parse_claim(const char *name, uint64_t *step)
{
    *step = number_after(CLAIM_PREFIX, name, 10);
    return strcmp(layout_claim(*step).text, name) == 0;
}

static bool is_whole_or_partial(const char *name, const char *file)
{
    size_t length = strlen(file);
    return strncmp(name, file, length) == 0 &&
           (!name[length] || strcmp(name + length, PARTIAL_SUFFIX) == 0);
}

bool layout_is_ours(const char *name)
{
    uint64_t shard = number_after(SHARD_PREFIX, name, 10);
    uint64_t step = number_after(CLAIM_PREFIX, name, 10);
    return is_whole_or_partial(name, MANIFEST_FILE) || is_whole_or_partial(name, INDEX_FILE) ||
           is_whole_or_partial(name, EXTRA_FILE) || is_whole_or_partial(name, FINISHED_FILE) ||
           is_whole_or_partial(name, layout_claim(step).text) ||
           (shard < MAX_SHARDS &&
            is_whole_or_partial(name, layout_shard_file((uint32_t)shard).text));
}

bool layout_is_partial(const char *name)
{
    const char *suffix = strrchr(name, '.');
    return suffix && strcmp(suffix, PARTIAL_SUFFIX) == 0;
}
