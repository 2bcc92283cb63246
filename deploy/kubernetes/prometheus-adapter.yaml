# Values for the prometheus-adapter Helm chart, which offer the queue's depth to the autoscaler.
rules:
  external:
    - seriesQuery: slotwise_queue_depth{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
