"""A JobSet manifest for Kubernetes."""

import argparse
import re
from typing import Any

import yaml

from maxdata.errors import ConfigError, Preempted

OPTIONS = {
    "--image": ("IMAGE", "a container image that has maxdata and the config"),
    "--gke-tpu": ("KIND:TOPOLOGY[:SLICES]", "TPUs, not GPUs, as in tpu-v6e-slice:4x4; --hosts counts one slice"),
}
_PORT = 8476


def describe(name: str, python_arguments: list[str], options: argparse.Namespace) -> str:
    if not options.image:
        raise ConfigError("--jobset needs an --image that has maxdata and the config.")
    if any(re.search(r"[\ud800-\udfff]", word) for word in (*python_arguments, options.image)):
        raise ConfigError("An argument is not UTF-8, which Kubernetes needs.")
    container: dict[str, Any] = {
        "name": "maxdata",
        "image": options.image,
        # No shell stands between SIGTERM and the trainer. Kubernetes expands $(NAME), and reads $$ as $.
        "command": ["python3", *(word.replace("$", "$$") for word in python_arguments)],
        "envFrom": [{"secretRef": {"name": "maxdata", "optional": True}}],
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": options.grace_seconds,
        "containers": [container],
        "volumes": [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}],
    }
    metadata: dict[str, Any] = {"name": name}
    slices, resource = 1, "nvidia.com/gpu"
    if (tpu := vars(options)["gke-tpu"]) is not None:  # GKE tells TPU pods of each other.
        match = re.fullmatch(r"([a-z0-9-]+):([0-9x]+)(?::([1-9][0-9]{0,3}))?", tpu)
        if not match or not options.devices_per_host:
            raise ConfigError("Give TPUs as in: --gke-tpu tpu-v6e-slice:4x4 --hosts 4 --devices-per-host 4")
        slices, resource = int(match[3] or 1), "google.com/tpu"
        pod["nodeSelector"] = {
            "cloud.google.com/gke-tpu-accelerator": match[1],
            "cloud.google.com/gke-tpu-topology": match[2],
        }
        metadata["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    else:  # With these, a pod needs no access to the Kubernetes API. Its index is in JOB_COMPLETION_INDEX.
        container["env"] = [
            {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{name}-hosts-0-0.{name}:{_PORT}"},
            {"name": "NNODES", "value": str(options.hosts)},
        ]
    if options.devices_per_host:
        container["resources"] = {"limits": {resource: options.devices_per_host}}
    job = {
        "completionMode": "Indexed",
        "completions": options.hosts,
        "parallelism": options.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [_on(ConfigError.exit_status, "FailJob"), _on(Preempted.exit_status, "Ignore")]},
        "template": {"spec": pod},
    }
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "failurePolicy": {
            "maxRestarts": options.max_restarts,
            "restartStrategy": "BlockingRecreate",  # The old pods leave the run folder first.
            "rules": [{"name": "mistake", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
        },
        "replicatedJobs": [{"name": "hosts", "replicas": slices, "template": {"spec": job}}],
    }
    manifest = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": spec}
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=2**30)


def _on(status: int, action: str) -> dict[str, Any]:
    return {"action": action, "onExitCodes": {"operator": "In", "values": [status]}}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Kubernetes takes more words for numbers or booleans than PyYAML does, such as 1e3 and y."""
        is_plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9_./-]+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
