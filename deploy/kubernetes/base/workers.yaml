apiVersion: apps/v1
kind: Deployment
metadata:
  name: slotwise-worker
spec:
  # No replicas: the autoscaler owns that number, and applying this file must not reset it.
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
  strategy:
    # A cluster seldom has a spare GPU for a new pod to start on before an old one has gone.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
    spec:
      # On SIGTERM a worker takes no new work, and gives what it holds up to 5 minutes to finish.
      terminationGracePeriodSeconds: 330
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would make the private files in the data directory readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: slotwise:cuda
          args: [worker, join, "http://slotwise:8470", --health-port, "8471"]
          ports:
            - {name: health, containerPort: 8471}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          # A worker may have models to download first.
          startupProbe:
            httpGet: {path: /health, port: 8471}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: 8471}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: 8471}
            timeoutSeconds: 5
          env:
            - name: SLOTWISE_CONFIG
              value: /etc/slotwise/slotwise.toml
            - name: SLOTWISE_JOIN_SECRET
              valueFrom:
                secretKeyRef: {name: slotwise-join, key: secret}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/slotwise, readOnly: true}
            - {name: data, mountPath: /var/lib/slotwise}
            - {name: cache, mountPath: /var/cache/slotwise}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: slotwise-worker}}
        - {name: data, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slotwise-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
