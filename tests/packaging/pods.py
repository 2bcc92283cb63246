"""Turns rendered manifests into what `podman kube play` runs, doing the part of a cluster's controllers."""

import base64
import json

import yaml

# Podman would run a probe as curl inside the container, which has none, so the test makes the calls.
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


class Manifests:
    def __init__(self, text):
        self._objects = list(yaml.safe_load_all(text))

    def of_kind(self, kind):
        return [item for item in self._objects if item["kind"] == kind]

    def container(self, kind):
        [workload] = self.of_kind(kind)
        [container] = workload["spec"]["template"]["spec"]["containers"]
        return container

    def pod(self, kind, name, models):
        """One replica with its configuration. `models` is a folder that stands in for their download."""
        [workload] = self.of_kind(kind)
        container = {key: value for key, value in self.container(kind).items() if key not in PROBES}
        mount = {"name": "models", "mountPath": "/var/cache/slotwise/models", "readOnly": True}
        container["volumeMounts"] = [*container["volumeMounts"], mount]
        spec = workload["spec"]["template"]["spec"]
        volumes = [*spec["volumes"], {"name": "models", "hostPath": {"path": str(models)}}]
        for claim in workload["spec"].get("volumeClaimTemplates", []):
            volume = claim["metadata"]["name"]
            volumes.append({"name": volume, "persistentVolumeClaim": {"claimName": f"{volume}-{name}"}})
        spec = spec | {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return yaml.safe_dump_all([*self.of_kind("ConfigMap"), pod])


def secret(**values):
    """A Secret's data, as `podman secret create` must be given it for a `secretKeyRef` to find."""
    return json.dumps({key: base64.b64encode(value.encode()).decode() for key, value in values.items()})
