# Workers without GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

configMapGenerator:
  - name: slotwise-worker
    namespace: slotwise
    behavior: replace
    files:
      - slotwise.toml=worker.toml

patches:
  - path: workers.yaml
