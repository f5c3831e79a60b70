/* Checks that a device gives the same bits as the CPU. Each case starts both from the same arrays,
 * makes the same call on each, and compares every bit. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "kernels/batch.h"
#include "kernels/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/rules/all.h"
#include "kernels/rules/whole.h"
#include "kernels/tensor_update.h"

/* The bits of edge values: zeros, denormals, ties, and either side of each type's overflow. */
static const uint32_t edges[] = {
    0x00000000, 0x00000001, 0x00018000, 0x007fffff, 0x00800000, 0x00800001, 0x00fffffc, 0x00fffffe,
    0x33000000, 0x33000001, 0x387fe000, 0x3f801000, 0x3f803000, 0x3f808000, 0x3f818000, 0x477fefff,
    0x477ff000, 0x47800000, 0x7f7f7fff, 0x7f7f8000, 0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fc12345,
};

/* Times this, 0x00fffffe rounds up to FLT_MIN and 0x00fffffc does not. */
#define SCALE 0x1.000002p-1F

/* The first is SCALE, for the edges' sake, and the second takes some of them past FLT_MAX. */
static const float source_weights[] = {SCALE, 1000, 0.1F};

/* The value to try for an option that is a number. It is within every range and, unlike the default
 * betas, it is under a half, so between() starts from its other end. */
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

enum array_index {
    SOURCES,
    SINKS = SOURCES + TYPES,
    WEIGHTS = SINKS + TYPES,
    MOMENTS,
    ARRAYS = MOMENTS + RULE_MAX_MOMENTS,
};

struct check_data {
    union {
        uint32_t wide[ELEMENTS];
        uint16_t narrow[ELEMENTS];
    } arrays[ARRAYS];
};

/* One side of the comparison: a device, and its results for the last case. */
struct check_side {
    struct device *device;
    struct check_data *memory; /* in the device's memory */
    struct check_data data;
    bool flags[TASKS];
    struct norm norm;
};

struct check_case {
    char name[256];
    struct operation operation;
    struct rule_step step;
    float combine_scale;
    bool weighted;
    uint32_t first_source; /* sources and sinks cycle through the types from these */
    uint32_t first_sink;
    uint32_t source_count;

    /* If there is a rule here, the case is one step of one tensor by it, and has no tasks. */
    const struct rule *whole_rule;
    struct tensor_shape shape;
    uint32_t first_element;
};

struct checker {
    struct check_data start;
    struct check_side subject;
    struct check_side cpu;
};

static enum dtype dtype_of(uint32_t array)
{
    return array < WEIGHTS ? dtypes[array % TYPES] : DTYPE_F32;
}

/* ---- The starting data */

static uint32_t next_random(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + 1;
    return (uint32_t)(*seed >> 32);
}

/* Returns an element's starting value, as the bits of a float32. Most chunks hold only ordinary
 * values, since a NaN hides the rest of its chunk from a norm. */
static uint32_t starting_bits(uint32_t array, uint32_t element, uint64_t *seed)
{
    if (element < EDGE_TASKS)
        return array < SINKS ? edges[element / 2] | element << 31 : 0;
    uint32_t bits = next_random(seed);
    uint32_t draw = next_random(seed) % (3 * EDGES);
    if (element < CHUNK_ELEMENTS || element >= ELEMENTS - CHUNK_ELEMENTS / 2) {
        if (draw < EDGES)
            return edges[draw];
        return draw < 2 * EDGES ? bits & 0x83ffffff : bits;
    }
    /* Rules take the square roots of moments, so the moments are positive, except that the first
     * has both signs in every other chunk. */
    bool positive = array > MOMENTS || (array == MOMENTS && element / CHUNK_ELEMENTS % 2);
    uint32_t sign = positive ? 0 : bits & ~F32_MAGNITUDE;
    return sign | (127 - draw / 2) << 23 | (bits & 0x7fffff);
}

static void fill(struct check_data *data)
{
    uint64_t seed = 1;
    for (uint32_t array = 0; array < ARRAYS; array++) {
        for (uint32_t i = 0; i < ELEMENTS; i++) {
            uint32_t bits = starting_bits(array, i, &seed);
            if (dtype_of(array) == DTYPE_F32)
                data->arrays[array].wide[i] = bits;
            else if (dtype_of(array) == DTYPE_BF16)
                data->arrays[array].narrow[i] = (uint16_t)(bits >> 16);
            else
                data->arrays[array].narrow[i] = f16_narrow(float_from_bits(bits));
        }
    }
}

/* ---- One case */

static void copy_data(struct device *device, struct check_data *to, struct check_data *from,
                      bool to_device)
{
    struct operand source = {from, DTYPE_U8, !to_device};
    struct operand sink = {to, DTYPE_U8, to_device};
    struct task task = {sizeof *to, &source, .source_count = 1, .sink_count = 1, .sinks = &sink};
    device->ops->combine(device, &task, 1);
}

static struct operand operand_of(const struct check_side *side, uint32_t array, uint64_t first)
{
    return operand_at((struct operand){&side->memory->arrays[array], dtype_of(array), true}, first);
}

static struct task make_task(struct check_side *side, const struct check_case *test,
                             uint32_t number, struct operand operands[2 * TYPES])
{
    bool edge = number < EDGE_TASKS;
    bool last = number == TASKS - 1;
    uint64_t first = last ? EDGE_TASKS + LONG_TASK_ELEMENTS : number;
    for (uint32_t i = 0; i < TYPES; i++) {
        operands[SOURCES + i] = operand_of(side, SOURCES + (test->first_source + i) % TYPES, first);
        operands[SINKS + i] = operand_of(side, SINKS + (test->first_sink + i) % TYPES, first);
    }
    uint64_t long_count = last ? ELEMENTS - first : LONG_TASK_ELEMENTS;
    struct task task = {
        .count = edge ? 1 : long_count,
        .sources = &operands[SOURCES],
        .source_count = edge ? 1 : test->source_count,
        .sinks = &operands[SINKS],
        .sink_count = TYPES,
        .source_weights = test->weighted ? source_weights : NULL,
        .nonfinite = &side->flags[number],
        .headroom_bits = test->weighted ? weight_headroom_bits(MAX_GRADIENT_WEIGHT) : 0,
        .scale = test->combine_scale,
        .step = &test->step,
        .weights = operand_of(side, WEIGHTS, first).data,
    };
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        task.moments[i] = operand_of(side, MOMENTS + i, first).data;
    return task;
}

static void run_tasks(struct check_side *side, const struct check_case *test)
{
    struct device *device = side->device;
    struct task tasks[TASKS];
    struct operand operands[TASKS][2 * TYPES];
    for (uint32_t i = 0; i < TASKS; i++)
        tasks[i] = make_task(side, test, i, operands[i]);
    if (test->operation.kind == OPERATION_COMBINE)
        device->ops->combine(device, tasks, TASKS);
    else if (test->operation.kind == OPERATION_MEASURE)
        device->ops->measure(device, tasks, TASKS, test->operation.norm_kind, &side->norm);
    else
        device->ops->update(device, tasks, TASKS, SCALE);
}

static bool run_whole_update(struct check_side *side, const struct check_case *test,
                             struct status *status)
{
    struct device *device = side->device;
    const struct rule *rule = test->whole_rule;
    uint64_t bytes = tensor_update_workspace_bytes(device, rule, test->shape);
    struct operand workspace = {device->ops->allocate(device, bytes, status), DTYPE_F32, true};
    if (!workspace.data)
        return false;
    struct operand gradient = operand_of(side, SOURCES, test->first_element);
    struct task task = {tensor_shape_elements(test->shape), &gradient, .source_count = 1,
                        .sink_count = 1, .sinks = &workspace};
    device->ops->combine(device, &task, 1);

    double options[RULE_MAX_OPTIONS];
    for (uint32_t i = 0; i < rule->option_count; i++)
        options[i] = rule->options[i].initial;
    float *moments[RULE_MAX_MOMENTS];
    for (uint32_t i = 0; i < RULE_MAX_MOMENTS; i++)
        moments[i] = operand_of(side, MOMENTS + i, test->first_element).data;
    struct tensor_update update;
    tensor_update_begin(&update, device, rule, options, (struct rule_history){.steps = 7},
                        test->shape, operand_of(side, WEIGHTS, test->first_element).data, moments,
                        workspace.data);
    bool queued = false;
    while (!queued)
        queued = tensor_update_advance(&update, &(uint64_t){0});
    bool finished = device_wait(device, device->ops->mark(device), status);
    device->ops->release(device, workspace.data, bytes);
    return finished;
}

static bool run_case(struct check_side *side, struct check_data *start,
                     const struct check_case *test, struct status *status)
{
    struct device *device = side->device;
    memset(side->flags, 0, sizeof side->flags);
    side->norm = (struct norm){0};
    copy_data(device, side->memory, start, true);
    if (!test->whole_rule)
        run_tasks(side, test);
    else if (!run_whole_update(side, test, status))
        return false;
    copy_data(device, &side->data, side->memory, false);
    return device_wait(device, device->ops->mark(device), status);
}

static uint32_t bits_at(const struct check_data *data, uint32_t array, uint32_t element)
{
    return dtype_of(array) == DTYPE_F32 ? data->arrays[array].wide[element]
                                        : data->arrays[array].narrow[element];
}

static const char *role_of(uint32_t array)
{
    if (array < SINKS)
        return "a source";
    if (array < WEIGHTS)
        return "a sink";
    return array == WEIGHTS ? "the weights" : "a moment";
}

static void describe_elements(const struct check_data *actual, const struct check_data *expected,
                              char *text, size_t size)
{
    for (uint32_t array = 0; array < ARRAYS; array++) {
        for (uint32_t i = 0; i < ELEMENTS; i++) {
            if (bits_at(actual, array, i) == bits_at(expected, array, i))
                continue;
            text_format(text, size, "element %u of %s in %s is 0x%x, not 0x%x", i, role_of(array),
                        dtype_name(dtype_of(array)), bits_at(actual, array, i),
                        bits_at(expected, array, i));
            return;
        }
    }
    text_format(text, size, "it wrote past an array's end");
}

static bool fail_case(const struct checker *checker, const char *name, const char *difference,
                      struct status *status)
{
    return fail(status, CODE_INTERNAL,
                "%s does not give the CPU's results for %s: %s; use another device, such as "
                "--device cpu, and report this message",
                checker->subject.device->description, name, difference);
}

static bool compare_case(struct checker *checker, const struct check_case *test,
                         struct status *status)
{
    struct check_side *subject = &checker->subject;
    struct check_side *cpu = &checker->cpu;
    if (!run_case(subject, &checker->start, test, status))
        return false;
    if (!run_case(cpu, &checker->start, test, status))
        return false;
    char difference[128];
    if (memcmp((const char *)&subject->data, (const char *)&cpu->data, sizeof cpu->data) != 0)
        describe_elements(&subject->data, &cpu->data, difference, sizeof difference);
    else if (memcmp(subject->flags, cpu->flags, sizeof cpu->flags) != 0)
        text_format(difference, sizeof difference, "it takes other values to be finite");
    else if (memcmp(&subject->norm, &cpu->norm, sizeof cpu->norm) != 0)
        text_format(difference, sizeof difference, "the norm has other bits");
    else
        return true;
    return fail_case(checker, test->name, difference, status);
}

/* ---- The cases */

static bool check_combine(struct checker *checker, struct status *status)
{
    struct check_case test = {.operation.kind = OPERATION_COMBINE, .source_count = 1};
    for (uint32_t pair = 0; pair < TYPES * TYPES; pair++) {
        test.first_source = pair / TYPES;
        test.first_sink = pair % TYPES;
        text_format(test.name, sizeof test.name, "a conversion from %s",
                    dtype_name(dtypes[test.first_source]));
        if (!compare_case(checker, &test, status))
            return false;
    }
    for (test.source_count = 0; test.source_count <= TYPES; test.source_count++) {
        text_format(test.name, sizeof test.name, "a sum of %u sources", test.source_count);
        if (test.source_count != 1 && !compare_case(checker, &test, status))
            return false;
    }
    test.combine_scale = SCALE;
    for (test.source_count = 1; test.source_count <= TYPES; test.source_count++) {
        test.first_source = test.source_count - 1;
        text_format(test.name, sizeof test.name, "a scaled sum of %u source%s", test.source_count,
                    test.source_count == 1 ? "" : "s");
        if (!compare_case(checker, &test, status))
            return false;
    }
    return true;
}

/* Compares checksums of ranges that are aligned or not, and that end within a word, a block or a
 * GPU's tile, or at its edge. */
static bool check_checksums(struct checker *checker, struct status *status)
{
    static const struct {
        uint32_t offset;
        uint32_t bytes;
    } parts[] = {{0, sizeof(struct check_data)},
                 {0, 0},
                 {0, 1},
                 {16, 4099},
                 {8, 65536},
                 {4, 6144},
                 {3, 70001}};
    enum {
        PARTS = sizeof parts / sizeof parts[0]
    };
    struct check_side *sides[] = {&checker->subject, &checker->cpu};
    uint64_t checksums[2][PARTS];
    for (size_t side = 0; side < 2; side++) {
        struct byte_range ranges[PARTS];
        for (size_t i = 0; i < PARTS; i++)
            ranges[i] =
                (struct byte_range){(char *)sides[side]->memory + parts[i].offset, parts[i].bytes};
        copy_data(sides[side]->device, sides[side]->memory, &checker->start, true);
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
        return fail_case(checker, "a checksum", difference, status);
    }
    return true;
}

static bool check_measure(struct checker *checker, struct status *status)
{
    static const char *const names[] = {
        [NORM_1] = "the 1-norm", [NORM_2] = "the 2-norm", [NORM_INFINITY] = "the infinity norm"};
    for (enum norm_kind kind = NORM_1; kind <= NORM_INFINITY; kind++) {
        struct check_case test = {.operation = {OPERATION_MEASURE, .norm_kind = kind},
                                  .source_count = TYPES};
        text_format(test.name, sizeof test.name, "%s", names[kind]);
        if (!compare_case(checker, &test, status))
            return false;
    }
    return true;
}

/* Prepares a step with the options in the set `changed` moved off their defaults. Returns false if
 * the rule forbids that combination. */
static bool prepare_rule(const struct rule *rule, uint32_t changed, struct check_case *test)
{
    double options[RULE_MAX_OPTIONS];
    text_format(test->name, sizeof test->name, "%s", rule->name);
    for (uint32_t i = 0; i < rule->option_count; i++) {
        const struct rule_option *option = &rule->options[i];
        options[i] = option->initial;
        if (changed >> i & 1) {
            options[i] = option->range == RULE_FLAG ? 1 - option->initial : OTHER_VALUE;
            text_append(test->name, sizeof test->name, " %s=%g", option->name, options[i]);
        }
    }
    struct status forbidden;
    if (!rule_check(rule, options, &forbidden))
        return false;
    /* The step is late enough that RAdam adapts with its default beta2, and does not with
     * OTHER_VALUE. */
    struct rule_history past = {
        .steps = 7, .moments = rule_moments(rule, options), .scalars = {0.25F, 0.5F}};
    rule_prepare(rule, options, past, &test->step);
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

/* Tries each variant that any set of options leads to, and also the step in which every numeric
 * option is changed. */
static bool check_rule(struct checker *checker, const struct rule *rule, struct status *status)
{
    struct variants variants = {0};
    struct check_case test = {.operation.kind = OPERATION_UPDATE};
    uint32_t numbers = 0;
    for (uint32_t i = 0; i < rule->option_count; i++)
        numbers |= (uint32_t)(rule->options[i].range != RULE_FLAG) << i;
    for (uint32_t changed = 0; changed < 1U << rule->option_count; changed++) {
        if (!prepare_rule(rule, changed, &test))
            continue;
        if (!is_new_variant(&variants, &test.step) && changed != numbers)
            continue;
        test.source_count = test.source_count % TYPES + 1;
        if (!compare_case(checker, &test, status))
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

/* Steps a vector and a batch of matrices, among the ordinary values and among the edges. A rule
 * that multiplies matrices is left out, since its bits may differ between devices. */
static bool check_whole_rule(struct checker *checker, const struct rule *rule,
                             struct status *status)
{
    static const uint64_t vector[] = {LONG_TASK_ELEMENTS};
    static const uint64_t large_matrices[] = {1, 67, 71};
    static const uint64_t small_matrices[] = {CHUNK_ELEMENTS / 4, 2, 2};
    static const struct {
        struct tensor_shape shape;
        uint32_t first_element;
    } tensors[] = {{{vector, 1}, CHUNK_ELEMENTS},
                   {{large_matrices, 3}, CHUNK_ELEMENTS},
                   {{vector, 1}, 0},
                   {{small_matrices, 3}, 0}};
    if (rule->whole->multiplies)
        return true;
    for (size_t i = 0; i < sizeof tensors / sizeof tensors[0]; i++) {
        struct check_case test = {.whole_rule = rule,
                                  .shape = tensors[i].shape,
                                  .first_element = tensors[i].first_element};
        text_format(test.name, sizeof test.name, "%s on a %zu-dimensional tensor", rule->name,
                    test.shape.dimensions);
        if (!compare_case(checker, &test, status))
            return false;
    }
    return true;
}

static bool check_whole_rules(struct checker *checker, struct status *status)
{
    static const struct rule *const rules[] = {FOR_EACH_WHOLE_RULE(WHOLE_RULE_ADDRESS)};
    for (size_t i = 0; i < sizeof rules / sizeof rules[0]; i++) {
        if (!check_whole_rule(checker, rules[i], status))
            return false;
    }
    return true;
}

static bool check_weighted_sums(struct checker *checker, struct status *status)
{
    struct check_case test = {.weighted = true};
    for (test.source_count = 1; test.source_count <= TYPES; test.source_count++) {
        test.first_source = test.source_count - 1;
        test.combine_scale = test.source_count == TYPES ? SCALE : 0;
        text_format(test.name, sizeof test.name, "a weighted sum of %u source%s", test.source_count,
                    test.source_count == 1 ? "" : "s");
        if (!compare_case(checker, &test, status))
            return false;
    }

    test.source_count = TYPES;
    test.operation = (struct operation){OPERATION_MEASURE, .norm_kind = NORM_2};
    text_format(test.name, sizeof test.name, "the 2-norm of a weighted sum");
    if (!compare_case(checker, &test, status))
        return false;

    /* Every rule gets its sum from the same code, so one rule is enough. */
    const struct rule *rule = rule_find("adamw", status);
    if (!rule)
        return false;
    test.operation = (struct operation){.kind = OPERATION_UPDATE};
    prepare_rule(rule, 0, &test);
    text_append(test.name, sizeof test.name, " on a weighted sum");
    return compare_case(checker, &test, status);
}

static bool open_side(struct check_side *side, struct device *device, struct status *status)
{
    side->device = device;
    side->memory = device->ops->allocate(device, sizeof *side->memory, status);
    return side->memory != NULL;
}

static void close_side(struct check_side *side)
{
    if (side->memory)
        side->device->ops->release(side->device, side->memory, sizeof *side->memory);
}

static bool check_all(struct checker *checker, struct device *device, struct device *cpu,
                      struct status *status)
{
    if (!open_side(&checker->cpu, cpu, status))
        return false;
    if (!open_side(&checker->subject, device, status))
        return false;
    if (!check_combine(checker, status))
        return false;
    if (!check_measure(checker, status))
        return false;
    if (!check_rules(checker, status))
        return false;
    if (!check_weighted_sums(checker, status))
        return false;
    if (!check_whole_rules(checker, status))
        return false;
    return check_checksums(checker, status);
}

bool device_check(struct device *device, struct status *status)
{
    struct checker *checker = calloc(1, sizeof *checker);
    if (!checker)
        return fail_memory(status);
    fill(&checker->start);
    struct device *cpu = cpu_open(1, status);
    if (!cpu) {
        free(checker);
        return false;
    }
    bool same = check_all(checker, device, cpu, status);
    close_side(&checker->subject);
    close_side(&checker->cpu);
    cpu->ops->close(cpu);
    free(checker);
    return same;
}
