apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotwise-worker
  namespace: slotwise
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      tolerations: null
      containers:
        - name: worker
          image: slotwise:cpu
          resources:
            requests: {memory: 2Gi}
            limits: {memory: 4Gi, nvidia.com/gpu: null}
