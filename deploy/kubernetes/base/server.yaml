apiVersion: v1
kind: Service
metadata:
  name: slotwise
  labels:
    app.kubernetes.io/component: server
spec:
  selector:
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slotwise
spec:
  serviceName: slotwise
  # One server owns the ledger. A second replica would be a second, separate queue.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/component: server
    spec:
      terminationGracePeriodSeconds: 60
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
        - name: server
          image: slotwise:cpu
          args: [serve]
          ports:
            - {name: http, containerPort: 8470}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /health, port: 8470}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health, port: 8470}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: 8470}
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
        - {name: config, configMap: {name: slotwise-server}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        # LMDB needs a block device or a local disk. NFS and its like are unsafe.
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
