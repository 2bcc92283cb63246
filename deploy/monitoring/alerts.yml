# Alert rules for Prometheus. The thresholds are starting points; alerts.test.yml shows when each fires.
groups:
  - name: slotwise
    rules:
      - alert: SlotwiseDown
        expr: up{job="slotwise"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Run `slotwise doctor` there, and check that the scraper's grant has not expired.

      - alert: SlotwiseInteractiveRequestsSlow
        expr: |
          histogram_quantile(0.95,
            sum by (instance, model, le) (rate(slotwise_first_token_seconds_bucket{class="interactive"}[10m]))
          ) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "People wait more than 5 s for the first token of {{ $labels.model }}."
          description: Send background work as `batch`, set `reserved_slots`, or pin the model.

      - alert: SlotwiseQueueStalled
        expr: slotwise_queue_depth > 0 and increase(slotwise_admissions_total[15m]) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Requests wait for {{ $labels.resource }}, and none has been admitted for 15 minutes."
          description: "`slotwise status` shows who holds its slots."

      - alert: SlotwiseLeasesExpiring
        expr: increase(slotwise_lease_expiries_total[15m]) > 5
        labels:
          severity: warning
        annotations:
          summary: "Leases on {{ $labels.resource }} keep running out."
          description: Its holders crash, stall or fail to renew, and each idles a slot until its lease ends.

      - alert: SlotwiseRunnerFailing
        expr: |
          increase(slotwise_runner_crashes_total[15m])
            + ignoring (outcome) increase(slotwise_runner_loads_total{outcome="failed"}[15m]) > 2
        labels:
          severity: critical
        annotations:
          summary: "The runner of {{ $labels.model }} keeps crashing or failing to load."
          description: "`slotwise runner logs` has its output."

      - alert: SlotwiseCommitsSlow
        expr: histogram_quantile(0.99, rate(slotwise_commit_seconds_bucket[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Commits on {{ $labels.instance }} take more than 100 ms."
          description: Move the data directory to a faster disk, or set `durability = "process"`.

      - alert: SlotwiseWorkersLost
        expr: slotwise_workers_unhealthy > slotwise_workers_unhealthy offset 30m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers of {{ $labels.instance }} have fallen silent or report a fault."
          description: "`slotwise worker list` shows which."
