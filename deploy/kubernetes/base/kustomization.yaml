apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: slotwise
labels:
  - pairs:
      app.kubernetes.io/name: slotwise
    includeSelectors: true

resources:
  - namespace.yaml
  - server.yaml
  - workers.yaml
  - scaling.yaml

# A generated name carries a hash of the contents, so a change replaces the pods that read it.
configMapGenerator:
  - name: slotwise-server
    files:
      - slotwise.toml=server.toml
  - name: slotwise-worker
    files:
      - slotwise.toml=worker.toml
