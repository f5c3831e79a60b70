groups:
  - name: stepwell
    rules:
      - alert: StepwellJobLostItsState
        expr: stepwell_failed == 1
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job_name }} has lost its state; `stepwell status` says how."
      - alert: StepwellShardAway
        expr: stepwell_shards_away > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} shards are away, so no job can step."
      # Every other alert uses the lead's metrics, so those alerts go quiet while the lead is away.
      - alert: StepwellLeadAway
        expr: count by (job) (last_over_time(stepwell_shards_away[1d])) unless count by (job) (stepwell_shards_away)
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The lead of {{ $labels.job }} does not answer, so no job can step."
      - alert: StepwellJobWaiting
        expr: stepwell_waiting_seconds > 600
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_name }} has waited ten minutes; `stepwell status` says for whom."
      - alert: StepwellStraggler
        expr: rate(stepwell_trainer_late_seconds_total[10m]) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_name }} spends half its time waiting for rank {{ $labels.rank }}."
      - alert: StepwellSkippingSteps
        expr: increase(stepwell_skipped_steps_total[10m]) > 0.1 * (delta(stepwell_step[10m]) > 0)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_name }} skips a tenth of its steps for gradients that are not finite."
      - alert: StepwellCheckpointFailing
        expr: stepwell_checkpoint_failing == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Job {{ $labels.job_name }} cannot be saved. `stepwell status` has the cause."
      - alert: StepwellCheckpointOld
        expr: stepwell_checkpoint_age_seconds > 7200 and delta(stepwell_step[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_name }} is training, and has not been saved for two hours."
      - alert: StepwellNeverSaved
        expr: delta(stepwell_step[30m]) > 0 unless stepwell_checkpoint_age_seconds
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: "Job {{ $labels.job_name }} has trained for two hours, and has no checkpoint."
