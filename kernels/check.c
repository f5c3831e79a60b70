/* Holds a device against the CPU. Each trial starts both from one image of some arrays, makes the
 * same call on each, and compares every bit. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "kernels/batch.h"
#include "kernels/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/rules/all.h"

/* Zeros, denormals, ties, and either side of each type's overflow. */
static const uint32_t edges[] = {
    0x00000000, 0x00000001, 0x00018000, 0x007fffff, 0x00800000, 0x00800001, 0x00fffffc, 0x00fffffe,
    0x33000000, 0x33000001, 0x387fe000, 0x3f801000, 0x3f803000, 0x3f808000, 0x3f818000, 0x477fefff,
    0x477ff000, 0x47800000, 0x7f7f7fff, 0x7f7f8000, 0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fc12345,
};

/* Times this, 0x00fffffe rounds up to FLT_MIN and 0x00fffffc does not. */
#define SCALE 0x1.000002p-1F

/* For options that are numbers. It is in every range, and the other side of a half from a beta. */
#define OTHER_VALUE 0.375

enum {
    TYPES = 3,
    EDGES = sizeof edges / sizeof edges[0],

    /* Each edge, with each sign, is a task with a flag of its own. A long task follows, aligned
     * and with a ragged end, and then one that starts where that ends. */
    EDGE_TASKS = 2 * EDGES,
    TASKS = EDGE_TASKS + 2,
    LONG_TASK_ELEMENTS = 5 * CHUNK_ELEMENTS + 3,
    ELEMENTS = 7 * CHUNK_ELEMENTS,

    MAX_VARIANTS = 64,
};

static const enum dtype dtypes[TYPES] = {DTYPE_F32, DTYPE_BF16, DTYPE_F16};

enum array {
    SOURCES,
    SINKS = SOURCES + TYPES,
    WEIGHTS = SINKS + TYPES,
    MOMENTS,
    ARRAYS = MOMENTS + RULE_MAX_MOMENTS,
};

struct image {
    union {
        uint32_t wide[ELEMENTS];
        uint16_t narrow[ELEMENTS];
    } arrays[ARRAYS];
};

/* A device, and what it made of the last trial. */
struct side {
    struct device *device;
    struct image *memory; /* the device's */
    struct image image;
    bool flags[TASKS];
    struct norm norm;
};

struct trial {
    char name[256];
    struct operation operation;
    struct rule_step step;
    float combine_scale;
    uint32_t first_source; /* sources and sinks go round the types from these */
    uint32_t first_sink;
    uint32_t source_count;
};

struct checker {
    struct image start;
    struct side subject;
    struct side cpu;
};

static enum dtype dtype_of(uint32_t array)
{
    return array < WEIGHTS ? dtypes[array % TYPES] : DTYPE_F32;
}

/* ---- The starting image */

static uint32_t next_random(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)(*seed >> 32);
}

/* Most chunks are tame, since a NaN hides the rest of its chunk from a norm. */
static uint32_t starting_bits(uint32_t array, uint32_t element, uint64_t *seed)
{
    if (element < EDGE_TASKS)
        return array < SINKS ? edges[element / 2] | element << 31 : 0;
    uint32_t bits = next_random(seed);
    uint32_t draw = next_random(seed) % (3 * EDGES);
    if (element < CHUNK_ELEMENTS || element >= ELEMENTS - CHUNK_ELEMENTS / 2)
        return draw < EDGES ? edges[draw] : draw < 2 * EDGES ? bits & 0x83ffffff : bits;
    /* Rules take the roots of moments, so only every other chunk has a first one with signs. */
    bool positive = array > MOMENTS || (array == MOMENTS && element / CHUNK_ELEMENTS % 2);
    uint32_t sign = positive ? 0 : bits & ~F32_MAGNITUDE;
    return sign | (127 - draw / 2) << 23 | (bits & 0x7fffff);
}

static void fill(struct image *image)
{
    uint64_t seed = 1;
    for (uint32_t array = 0; array < ARRAYS; array++) {
        for (uint32_t i = 0; i < ELEMENTS; i++) {
            uint32_t bits = starting_bits(array, i, &seed);
            if (dtype_of(array) == DTYPE_F32)
                image->arrays[array].wide[i] = bits;
            else if (dtype_of(array) == DTYPE_BF16)
                image->arrays[array].narrow[i] = (uint16_t)(bits >> 16);
            else
                image->arrays[array].narrow[i] = f16_narrow(float_from_bits(bits));
        }
    }
}

/* ---- One trial */

static void copy_image(struct device *device, struct image *to, struct image *from, bool up)
{
    struct operand source = {from, DTYPE_U8, !up};
    struct operand sink = {to, DTYPE_U8, up};
    struct task task = {sizeof *to, &source, .source_count = 1, .sink_count = 1, .sinks = &sink};
    device->ops->combine(device, &task, 1);
}

static struct operand operand_of(const struct side *side, uint32_t array, uint64_t first)
{
    return operand_at((struct operand){&side->memory->arrays[array], dtype_of(array), true}, first);
}

static struct task make_task(struct side *side, const struct trial *trial, uint32_t number,
                             struct operand operands[2 * TYPES])
{
    bool edge = number < EDGE_TASKS;
    bool last = number == TASKS - 1;
    uint64_t first = last ? EDGE_TASKS + LONG_TASK_ELEMENTS : number;
    for (uint32_t i = 0; i < TYPES; i++) {
        operands[SOURCES + i] =
            operand_of(side, SOURCES + (trial->first_source + i) % TYPES, first);
        operands[SINKS + i] = operand_of(side, SINKS + (trial->first_sink + i) % TYPES, first);
    }
    struct task task = {
        .count = edge ? 1 : (last ? ELEMENTS - first : LONG_TASK_ELEMENTS),
        .sources = &operands[SOURCES],
        .source_count = edge ? 1 : trial->source_count,
        .sinks = &operands[SINKS],
        .sink_count = TYPES,
        .nonfinite = &side->flags[number],
        .scale = trial->combine_scale,
        .step = &trial->step,
        .weights = operand_of(side, WEIGHTS, first).data,
    };
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        task.moments[i] = operand_of(side, MOMENTS + i, first).data;
    return task;
}

static bool run_trial(struct side *side, struct image *start, const struct trial *trial,
                      struct status *status)
{
    struct device *device = side->device;
    struct task tasks[TASKS];
    struct operand operands[TASKS][2 * TYPES];
    for (uint32_t i = 0; i < TASKS; i++)
        tasks[i] = make_task(side, trial, i, operands[i]);
    memset(side->flags, 0, sizeof side->flags);
    side->norm = (struct norm){0};

    copy_image(device, side->memory, start, true);
    if (trial->operation.kind == OPERATION_COMBINE)
        device->ops->combine(device, tasks, TASKS);
    else if (trial->operation.kind == OPERATION_MEASURE)
        device->ops->measure(device, tasks, TASKS, trial->operation.norm_kind, &side->norm);
    else
        device->ops->update(device, tasks, TASKS, SCALE);
    copy_image(device, &side->image, side->memory, false);
    return device_wait(device, device->ops->mark(device), status);
}

static uint32_t bits_at(const struct image *image, uint32_t array, uint32_t element)
{
    return dtype_of(array) == DTYPE_F32 ? image->arrays[array].wide[element]
                                        : image->arrays[array].narrow[element];
}

static void describe_elements(const struct image *seen, const struct image *right, char *text,
                              size_t size)
{
    for (uint32_t array = 0; array < ARRAYS; array++) {
        const char *role = array < SINKS      ? "a source"
                           : array < WEIGHTS  ? "a sink"
                           : array == WEIGHTS ? "the weights"
                                              : "a moment";
        for (uint32_t i = 0; i < ELEMENTS; i++) {
            if (bits_at(seen, array, i) == bits_at(right, array, i))
                continue;
            text_format(text, size, "element %u of %s in %s is 0x%x, not 0x%x", i, role,
                        dtype_name(dtype_of(array)), bits_at(seen, array, i),
                        bits_at(right, array, i));
            return;
        }
    }
    text_format(text, size, "it wrote past an array's end");
}

static bool fail_trial(const struct checker *checker, const char *name, const char *difference,
                       struct status *status)
{
    return fail(status, CODE_INTERNAL,
                "%s does not give the CPU's results for %s: %s; use another device, such as "
                "--device cpu, and report this message",
                checker->subject.device->description, name, difference);
}

static bool passes(struct checker *checker, const struct trial *trial, struct status *status)
{
    struct side *subject = &checker->subject;
    struct side *cpu = &checker->cpu;
    if (!run_trial(subject, &checker->start, trial, status) ||
        !run_trial(cpu, &checker->start, trial, status))
        return false;
    char difference[128];
    if (memcmp((const char *)&subject->image, (const char *)&cpu->image, sizeof cpu->image) != 0)
        describe_elements(&subject->image, &cpu->image, difference, sizeof difference);
    else if (memcmp(subject->flags, cpu->flags, sizeof cpu->flags) != 0)
        text_format(difference, sizeof difference, "it takes other values to be finite");
    else if (memcmp(&subject->norm, &cpu->norm, sizeof cpu->norm) != 0)
        text_format(difference, sizeof difference, "the norm has other bits");
    else
        return true;
    return fail_trial(checker, trial->name, difference, status);
}

/* ---- The trials */

static bool check_combine(struct checker *checker, struct status *status)
{
    struct trial trial = {.operation.kind = OPERATION_COMBINE, .source_count = 1};
    for (uint32_t pair = 0; pair < TYPES * TYPES; pair++) {
        trial.first_source = pair / TYPES;
        trial.first_sink = pair % TYPES;
        text_format(trial.name, sizeof trial.name, "a conversion from %s",
                    dtype_name(dtypes[trial.first_source]));
        if (!passes(checker, &trial, status))
            return false;
    }
    for (trial.source_count = 0; trial.source_count <= TYPES; trial.source_count++) {
        text_format(trial.name, sizeof trial.name, "a sum of %u sources", trial.source_count);
        if (trial.source_count != 1 && !passes(checker, &trial, status))
            return false;
    }
    trial.combine_scale = SCALE;
    for (trial.source_count = 1; trial.source_count <= TYPES; trial.source_count++) {
        trial.first_source = trial.source_count - 1;
        text_format(trial.name, sizeof trial.name, "a scaled sum of %u source%s",
                    trial.source_count, trial.source_count == 1 ? "" : "s");
        if (!passes(checker, &trial, status))
            return false;
    }
    return true;
}

/* The ranges are aligned or not, and end within a word, a block or a GPU's tile, or at its edge. */
static bool check_checksums(struct checker *checker, struct status *status)
{
    static const struct {
        uint32_t offset;
        uint32_t bytes;
    } parts[] = {
        {0, sizeof(struct image)}, {0, 0}, {0, 1}, {16, 4099}, {8, 65536}, {4, 6144}, {3, 70001}};
    enum {
        PARTS = sizeof parts / sizeof parts[0]
    };
    struct side *sides[] = {&checker->subject, &checker->cpu};
    uint64_t checksums[2][PARTS];
    for (size_t side = 0; side < 2; side++) {
        struct byte_range ranges[PARTS];
        for (size_t i = 0; i < PARTS; i++)
            ranges[i] =
                (struct byte_range){(char *)sides[side]->memory + parts[i].offset, parts[i].bytes};
        copy_image(sides[side]->device, sides[side]->memory, &checker->start, true);
        if (!device_checksums(sides[side]->device, ranges, PARTS, checksums[side], status))
            return false;
    }
    for (size_t i = 0; i < PARTS; i++) {
        if (checksums[0][i] == checksums[1][i])
            continue;
        char difference[128];
        text_format(difference, sizeof difference,
                    "that of %u bytes at offset %u is 0x%" PRIx64 ", not 0x%" PRIx64,
                    parts[i].bytes, parts[i].offset, checksums[0][i], checksums[1][i]);
        return fail_trial(checker, "a checksum", difference, status);
    }
    return true;
}

static bool check_measure(struct checker *checker, struct status *status)
{
    static const char *const names[] = {
        [NORM_1] = "the 1-norm", [NORM_2] = "the 2-norm", [NORM_INFINITY] = "the infinity norm"};
    for (enum norm_kind kind = NORM_1; kind <= NORM_INFINITY; kind++) {
        struct trial trial = {.operation = {OPERATION_MEASURE, .norm_kind = kind},
                              .source_count = TYPES};
        text_format(trial.name, sizeof trial.name, "%s", names[kind]);
        if (!passes(checker, &trial, status))
            return false;
    }
    return true;
}

/* Moves the options in the set `changed` off their defaults. False if the rule forbids that. */
static bool prepare_rule(const struct rule *rule, uint32_t changed, struct trial *trial)
{
    double options[RULE_MAX_OPTIONS];
    text_format(trial->name, sizeof trial->name, "%s", rule->name);
    for (uint32_t i = 0; i < rule->option_count; i++) {
        const struct rule_option *option = &rule->options[i];
        options[i] = option->initial;
        if (changed >> i & 1) {
            options[i] = option->range == RULE_FLAG ? 1 - option->initial : OTHER_VALUE;
            text_append(trial->name, sizeof trial->name, " %s=%g", option->name, options[i]);
        }
    }
    struct status forbidden;
    if (!rule_check(rule, options, &forbidden))
        return false;
    /* Late enough that RAdam adapts by default, and does not with the other beta2. */
    struct rule_history past = {
        .steps = 7, .moments = rule_moments(rule, options), .scalar = 0.25F};
    rule_prepare(rule, options, past, &trial->step);
    return true;
}

/* Steps of one variant take the same branches, and differ only in their constants. */
struct variants {
    uint32_t count;
    struct rule_step seen[MAX_VARIANTS];
};

static bool is_new_variant(struct variants *variants, const struct rule_step *step)
{
    for (uint32_t i = 0; i < variants->count; i++) {
        const struct rule_step *seen = &variants->seen[i];
        if (seen->moments == step->moments && seen->flags == step->flags)
            return false;
    }
    if (variants->count < MAX_VARIANTS)
        variants->seen[variants->count++] = *step;
    return true;
}

/* Tries each variant that any set of options leads to, and once with every number moved. */
static bool check_rule(struct checker *checker, const struct rule *rule, struct status *status)
{
    struct variants variants = {0};
    struct trial trial = {.operation.kind = OPERATION_UPDATE};
    uint32_t numbers = 0;
    for (uint32_t i = 0; i < rule->option_count; i++)
        numbers |= (uint32_t)(rule->options[i].range != RULE_FLAG) << i;
    for (uint32_t changed = 0; changed < 1U << rule->option_count; changed++) {
        if (!prepare_rule(rule, changed, &trial))
            continue;
        if (!is_new_variant(&variants, &trial.step) && changed != numbers)
            continue;
        trial.source_count = trial.source_count % TYPES + 1;
        if (!passes(checker, &trial, status))
            return false;
    }
    return true;
}

static bool check_rules(struct checker *checker, struct status *status)
{
#define RULE_NAME(name, fixed, all) #name,
    static const char *const names[] = {FOR_EACH_RULE(RULE_NAME)};
    for (size_t i = 0; i < sizeof names / sizeof names[0]; i++) {
        const struct rule *rule = rule_find(names[i], status);
        if (!rule || !check_rule(checker, rule, status))
            return false;
    }
    return true;
}

static bool open_side(struct side *side, struct device *device, struct status *status)
{
    side->device = device;
    side->memory = device->ops->allocate(device, sizeof *side->memory, status);
    return side->memory != NULL;
}

static void close_side(struct side *side)
{
    if (side->memory)
        side->device->ops->release(side->device, side->memory, sizeof *side->memory);
}

bool device_check(struct device *device, struct status *status)
{
    struct checker *checker = calloc(1, sizeof *checker);
    if (!checker)
        return fail_memory(status);
    fill(&checker->start);
    struct device *cpu = cpu_open(1, status);
    bool same = cpu && open_side(&checker->cpu, cpu, status) &&
                open_side(&checker->subject, device, status) && check_combine(checker, status) &&
                check_measure(checker, status) && check_rules(checker, status) &&
                check_checksums(checker, status);
    close_side(&checker->subject);
    close_side(&checker->cpu);
    if (cpu)
        cpu->ops->close(cpu);
    free(checker);
    return same;
}
