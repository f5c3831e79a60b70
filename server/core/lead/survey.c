#include "server/core/lead/survey.h"

#include <math.h>
#include <stdlib.h>

#include "common/text.h"
#include "server/core/lead/directory.h"
#include "server/core/lead/duty.h"
#include "stepwell/v1/state.pb-c.h"

enum {
    PATIENCE_MS = 2000,
    DEFAULT_LIMIT = 10,
    MAX_LIMIT = 1000,
};

void survey_free(struct survey *survey)
{
    free(survey->squares);
    free(survey->norms);
}

/* With no memory for it, the step simply has none. */
bool survey_begin(struct job *job, const Wire__Ready *plan)
{
    if (job->survey.wanted && plan->goal == WIRE__GOAL__GOAL_STEP)
        job->survey.squares = calloc(job->model.count, sizeof(double));
    return job->survey.squares != NULL;
}

void survey_hear(struct job *job, const Wire__Vote *vote)
{
    if (job->survey.squares && vote->n_squares != job->model.count)
        survey_end(job, 0);
    for (size_t i = 0; job->survey.squares && i < vote->n_squares; i++)
        job->survey.squares[i] += vote->squares[i];
}

void survey_end(struct job *job, uint32_t members)
{
    struct survey *survey = &job->survey;
    double *squares = survey->squares;
    survey->squares = NULL;
    if (!squares || members == 0) {
        free(squares);
        return;
    }
    double total = 0;
    for (size_t i = 0; i < job->model.count; i++) {
        total += squares[i];
        squares[i] = sqrt(squares[i]) / members;
    }
    free(survey->norms);
    job->gradient_norm = sqrt(total) / members;
    *survey = (struct survey){.norms = squares,
                              .norm = job->gradient_norm,
                              .step = job->stamp.step,
                              .count = survey->count + 1};
}

/* ---- The call */

struct asking {
    struct duty duty;
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t count; /* of the job's surveys when it was made */
    uint64_t deadline_ms;
};

static int compare_norms(const void *a, const void *b)
{
    double x = (*(Wire__TensorNorm *const *)a)->norm;
    double y = (*(Wire__TensorNorm *const *)b)->norm;
    return isnan(x) || isnan(y) ? !isnan(x) - !isnan(y) : (x < y) - (x > y);
}

static bool answer(struct link *link, const struct job *job, struct status *status)
{
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    Wire__GetGradientNormsResponse response = WIRE__GET_GRADIENT_NORMS_RESPONSE__INIT;
    response.step = job->survey.step;
    response.norm = job->survey.norm;
    response.tensors =
        message_new_list(link->waiting, &wire__tensor_norm__descriptor, job->model.count);
    if (!response.tensors)
        return fail_memory(status);
    for (size_t i = 0; job->survey.norms && i < job->model.count; i++) {
        if (job->model.tensors[i]->buffer)
            continue;
        response.tensors[response.n_tensors]->tensor = job->model.tensors[i]->name;
        response.tensors[response.n_tensors++]->norm = job->survey.norms[i];
    }
    qsort(response.tensors, response.n_tensors, sizeof(Wire__TensorNorm *), compare_norms);
    size_t limit = request->limit ? request->limit : DEFAULT_LIMIT;
    response.n_tensors = response.n_tensors < limit ? response.n_tensors : limit;
    link_send(link, &response.base, NULL);
    return true;
}

static bool poll_asking(struct duty *duty, bool *active)
{
    struct asking *asking = (struct asking *)duty;
    const struct job *job = directory_find(duty->cluster, asking->job, &duty->failure);
    if (job && job->survey.count == asking->count && job->member_count > 0 &&
        duty->cluster->now_ms < asking->deadline_ms)
        return true;
    *active = true;
    if (job)
        answer(duty->link, job, &duty->failure);
    return false;
}

bool survey_accept(struct job *job, struct link *link, struct status *status)
{
    static const struct duty_kind kind = {sizeof(struct asking), poll_asking, NULL};
    const Wire__GetGradientNormsRequest *request = link_peek(link);
    if (request->limit > MAX_LIMIT)
        return fail(status, CODE_OUT_OF_RANGE,
                    "a limit of %u is out of range; ask for %d tensors at most", request->limit,
                    MAX_LIMIT);
    struct asking *asking = duty_new(job->cluster, &kind, link, status);
    if (!asking)
        return false;
    text_format(asking->job, sizeof asking->job, "%s", job->name);
    asking->count = job->survey.count;
    asking->deadline_ms = job->cluster->now_ms + PATIENCE_MS;
    job->survey.wanted = true;
    return true;
}
