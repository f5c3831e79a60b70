#include "server/lead/job/job.h"

#include "common/base/text.h"
#include "common/model/record.h"

bool job_check_readable(const struct job *job, struct status *status)
{
    if (job_has_failed(job)) {
        *status = job->residency.failure;
        return false;
    }
    if (job->residency.state == JOB_EMPTY && !job->loading)
        return fail(status, CODE_PRECONDITION,
                    "job '%s' has no weights until all its ranks have joined; GetStatus says who "
                    "is missing",
                    job->name);
    return true;
}

Wire__Record job_record(const struct job *job)
{
    const struct job_metadata *metadata = &job->metadata;
    Wire__Record record = WIRE__RECORD__INIT;
    record.job = job->name;
    record.rules = (ProtobufCBinaryData){job->model.count, metadata->counters.rules};
    record.tensors = job->model.tensors;
    record.n_tensors = record.n_steps = job->model.count;
    record.map = job->map;
    record.step = job_step(job);
    record.skipped_steps = metadata->skipped_steps;
    record.steps = metadata->counters.steps;
    record.scalars = metadata->counters.scalars;
    record.n_scalars = job->model.count * RULE_MAX_SCALARS;
    record.arrays = (ProtobufCBinaryData){job->model.count, metadata->counters.arrays};
    record.progress = (Wire__Progress *)job_progress(job);
    record.last = (Wire__Outcome *)&metadata->last_outcome;
    record.lineage = (Wire__Lineage *)&metadata->lineage.wire;
    record.skipping = metadata->skipping;
    record.cursor = sampling_cursor(&job->sampling);
    record.run = metadata->run;
    return record;
}

struct message *job_copy_whole_record(const struct job *job)
{
    Wire__Record record = job_record(job);
    return record_with_optimizer_state(&record,
                                       message_optimizer_state(job->metadata.optimizer_state));
}

bool job_check_record(const struct job *job, const Wire__Record *record, const char *name,
                      struct status *status)
{
    const struct tensor_counters *counters = &job->metadata.counters;
    struct model model = record_model(record);
    if (!model_compare(&model, name, &job->model, "the shards", status))
        return false;
    for (size_t i = 0; i < model.count; i++)
        if (!model.tensors[i]->buffer && record_has_state(record, i) &&
            !tensor_counters_allow(counters, i, record_rule(record, i)))
            return fail(status, CODE_INVALID,
                        "%s is of %s, but the job uses %s for '%s'; delete the job, or use another",
                        name, rule_describe(record_rule(record, i)),
                        rule_describe(tensor_counters_rule(counters, i)), model.tensors[i]->name);
    return true;
}

void job_set_outcome(struct job *job)
{
    metadata_set_outcome(job);
    stores_note_outcome(job);
    members_note_outcome(job);
}

void job_warn(struct job *job, const char *format, ...)
{
    char text[STATUS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    cluster_report(job->cluster, job->name, "%s", text);
    FOR_EACH_MEMBER (member, job)
        member_notify(member, text);
}
