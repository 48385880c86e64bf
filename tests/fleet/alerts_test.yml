rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'initwatch_state{instance="a", state="stalled"}', values: 0 0 0 1 1}
      - {series: 'initwatch_cause{instance="a", cause="lock_held"}', values: 0 1 1 1 1}
      - {series: 'initwatch_cause{instance="a", cause="slow"}', values: 1 0 0 0 0}
      - {series: 'initwatch_seconds_without_progress{instance="a"}', values: 0 90 150 210 270}
      - {series: 'initwatch_state{instance="b", state="failed"}', values: 0 0 0 1 1}
      - {series: 'initwatch_cause{instance="b", cause="died"}', values: 0 0 0 1 1}
      - {series: 'initwatch_state{instance="c", state="progressing"}', values: 1+0x70}
      - {series: 'initwatch_stage{instance="c", stage="startup"}', values: 1+0x70}
    alert_rule_test:
      - {eval_time: 2m, alertname: JobStalled}
      - {eval_time: 4m, alertname: JobMayBeStalling}
      - {eval_time: 30m, alertname: JobStartsSlowly}
      - eval_time: 2m
        alertname: JobMayBeStalling
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a has waited over two minutes for one process}
      - eval_time: 4m
        alertname: JobStalled
        exp_alerts:
          - exp_labels: {instance: a, cause: lock_held, severity: page}
            exp_annotations: {summary: "a is stalled (lock_held): run `initwatch status` there"}
      - eval_time: 4m
        alertname: JobFailed
        exp_alerts:
          - exp_labels: {instance: b, cause: died, severity: page}
            exp_annotations: {summary: "b has failed (died): read its log or its report folder"}
      - eval_time: 65m
        alertname: JobStartsSlowly
        exp_alerts:
          - exp_labels: {instance: c, stage: startup, severity: info}
            exp_annotations: {summary: "c still advances, but has been starting for over an hour"}
