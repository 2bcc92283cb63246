# The metric comes from Prometheus through its adapter; see ../prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: slotwise-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: slotwise-worker}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: slotwise_queue_depth}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleUp:
      # A new worker has to load its models before it shortens the queue.
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      # An empty queue may only mean that the workers are just enough, so they leave one at a time.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
