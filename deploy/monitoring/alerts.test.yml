# promtool test rules alerts.test.yml
# Each alert is checked at a time when it must be quiet, and at one when it must fire.
rule_files:
  - alerts.yml
evaluation_interval: 1m
tests:
  - name: SlotwiseDown
    interval: 1m
    input_series:
      - series: up{job="slotwise",instance="gpu:8470"}
        values: 1 1 0x10
    alert_rule_test:
      - eval_time: 3m
        alertname: SlotwiseDown
        exp_alerts: []
      - eval_time: 5m
        alertname: SlotwiseDown
        exp_alerts:
          - exp_labels:
              job: slotwise
              instance: gpu:8470
              severity: critical
            exp_annotations:
              summary: gpu:8470 cannot be scraped.
              description: Run `slotwise doctor` there, and check that the scraper's grant has not expired.
  - name: SlotwiseInteractiveRequestsSlow
    interval: 1m
    input_series:
      - series: slotwise_first_token_seconds_bucket{model="smol",class="interactive",le="1.0"}
        values: 0+10x20 200x30
      - series: slotwise_first_token_seconds_bucket{model="smol",class="interactive",le="10.0"}
        values: 0+10x51
      - series: slotwise_first_token_seconds_bucket{model="smol",class="interactive",le="+Inf"}
        values: 0+10x51
      - series: slotwise_first_token_seconds_bucket{model="smol",class="batch",le="1.0"}
        values: '0x51'
      - series: slotwise_first_token_seconds_bucket{model="smol",class="batch",le="10.0"}
        values: 0+100x51
      - series: slotwise_first_token_seconds_bucket{model="smol",class="batch",le="+Inf"}
        values: 0+100x51
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotwiseInteractiveRequestsSlow
        exp_alerts: []
      - eval_time: 45m
        alertname: SlotwiseInteractiveRequestsSlow
        exp_alerts:
          - exp_labels:
              model: smol
              severity: warning
            exp_annotations:
              summary: People wait more than 5 s for the first token of smol.
              description: Send background work as `batch`, set `reserved_slots`, or pin the model.
  - name: SlotwiseQueueStalled
    interval: 1m
    input_series:
      - series: slotwise_queue_depth{resource="gpu0"}
        values: 4x80
      - series: slotwise_admissions_total{resource="gpu0"}
        values: 0+1x30 30x49
      - series: slotwise_queue_depth{resource="idle"}
        values: '0x80'
      - series: slotwise_admissions_total{resource="idle"}
        values: 7x80
    alert_rule_test:
      - eval_time: 35m
        alertname: SlotwiseQueueStalled
        exp_alerts: []
      - eval_time: 70m
        alertname: SlotwiseQueueStalled
        exp_alerts:
          - exp_labels:
              resource: gpu0
              severity: warning
            exp_annotations:
              summary: Requests wait for gpu0, and none has been admitted for 15 minutes.
              description: '`slotwise status` shows who holds its slots.'
  - name: SlotwiseLeasesExpiring
    interval: 1m
    input_series:
      - series: slotwise_lease_expiries_total{resource="gpu0"}
        values: 0x10 1x10 1+1x20
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotwiseLeasesExpiring
        exp_alerts: []
      - eval_time: 35m
        alertname: SlotwiseLeasesExpiring
        exp_alerts:
          - exp_labels:
              resource: gpu0
              severity: warning
            exp_annotations:
              summary: Leases on gpu0 keep running out.
              description: Its holders crash, stall or fail to renew, and each idles a slot until its lease ends.
  - name: SlotwiseRunnerFailing
    interval: 1m
    input_series:
      - series: slotwise_runner_crashes_total{model="smol"}
        values: 0x10 1x10 3x20
      - series: slotwise_runner_loads_total{model="smol",outcome="failed"}
        values: 0x21 1x20
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotwiseRunnerFailing
        exp_alerts: []
      - eval_time: 30m
        alertname: SlotwiseRunnerFailing
        exp_alerts:
          - exp_labels:
              model: smol
              severity: critical
            exp_annotations:
              summary: The runner of smol keeps crashing or failing to load.
              description: '`slotwise runner logs` has its output.'
  - name: SlotwiseCommitsSlow
    interval: 1m
    input_series:
      - series: slotwise_commit_seconds_bucket{instance="gpu:8470",le="0.01"}
        values: 0+100x20 2000x30
      - series: slotwise_commit_seconds_bucket{instance="gpu:8470",le="1.0"}
        values: 0+100x51
      - series: slotwise_commit_seconds_bucket{instance="gpu:8470",le="+Inf"}
        values: 0+100x51
    alert_rule_test:
      - eval_time: 20m
        alertname: SlotwiseCommitsSlow
        exp_alerts: []
      - eval_time: 40m
        alertname: SlotwiseCommitsSlow
        exp_alerts:
          - exp_labels:
              instance: gpu:8470
              severity: warning
            exp_annotations:
              summary: Commits on gpu:8470 take more than 100 ms.
              description: Move the data directory to a faster disk, or set `durability = "process"`.
  - name: SlotwiseWorkersLost
    interval: 1m
    input_series:
      - series: slotwise_workers_unhealthy{instance="gpu:8470"}
        values: 1x40 2x20
    alert_rule_test:
      - eval_time: 40m
        alertname: SlotwiseWorkersLost
        exp_alerts: []
      - eval_time: 50m
        alertname: SlotwiseWorkersLost
        exp_alerts:
          - exp_labels:
              instance: gpu:8470
              severity: warning
            exp_annotations:
              summary: Workers of gpu:8470 have fallen silent or report a fault.
              description: '`slotwise worker list` shows which.'
