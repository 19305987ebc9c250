"""A JobSet manifest for Kubernetes."""

import argparse
import math
import re
from typing import Any

import yaml

from maxdata.errors import ConfigError, Preempted
from maxdata.log import logger

OPTIONS: dict[str, dict[str, Any]] = {
    "--image": {"metavar": "IMAGE", "help": "a container image that has maxdata and the config"},
    "--gke-tpu": {
        "metavar": "KIND:TOPOLOGY[:SLICES]",
        "help": "TPUs, not GPUs, as in tpu-v6e-slice:4x4; --hosts counts one slice",
    },
    "--host-network": {"action": "store_true", "help": "use the node's network, with one pod to a node"},
    "--rdma": {
        "action": "append",
        "metavar": "RESOURCE=COUNT",
        "help": "network adapters for each pod, as in vpc.amazonaws.com/efa=32 or rdma/ib=1",
    },
    "--rdma-claim": {"metavar": "TEMPLATE", "help": "network adapters from a ResourceClaimTemplate"},
    "--resource": {
        "action": "append",
        "metavar": "RESOURCE=AMOUNT",
        "help": "anything else for each pod, as in hugepages-2Mi=5120Mi or memory=1500Gi",
    },
    "--annotation": {
        "action": "append",
        "metavar": "KEY=TEXT",
        "help": "for each pod, as in k8s.v1.cni.cncf.io/networks=rail-0,rail-1",
    },
}
_PORT = 8476
_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_KEY = rf"({_NAME}/)?[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?"
_AMOUNT = r"[0-9]+(\.[0-9]+)?([KMGTP]i|[mkMGTP])?"


def describe(name: str, python_arguments: list[str], options: argparse.Namespace) -> str:
    if not options.image:
        raise ConfigError("--jobset needs an --image that has maxdata and the config.")
    words = (*python_arguments, options.image, *(options.annotation or ()))
    if any(re.search(r"[\ud800-\udfff]", word) for word in words):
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
        match = re.fullmatch(r"([a-z0-9-]+):([0-9]{1,4}(?:x[0-9]{1,4}){0,2})(?::([1-9][0-9]{0,3}))?", tpu)
        if not match or not options.devices_per_host:
            raise ConfigError("Give TPUs as in: --gke-tpu tpu-v6e-slice:4x4 --hosts 4 --devices-per-host 4")
        if (chips := math.prod(map(int, match[2].split("x")))) != options.hosts * options.devices_per_host:
            raise ConfigError(
                f"A slice of {match[2]} has {chips} chips, which --hosts times --devices-per-host must equal."
            )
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
    if limits := _limits(resource, options):
        container["resources"] = {"limits": limits}
    _connect(pod, container, options)
    uses_the_network = slices > 1 if tpu else options.hosts > 1 and options.devices_per_host
    if uses_the_network and not any(vars(options)[key] for key in ("host-network", "rdma", "rdma-claim", "annotation")):
        logger.warning("Gradients will cross the pod network, which is slow. See --host-network and --rdma.")
    annotations = _pairs("--annotation", options.annotation, "(?s:.*)")
    pod_rules = [  # The first that fits decides.
        _on(Preempted.exit_status, "Ignore"),
        # Ignoring this pod would not do: the others lose their peer, and their crashes would count.
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        _on(ConfigError.exit_status, "FailJob"),
    ]
    job = {
        "completionMode": "Indexed",
        "completions": options.hosts,
        "parallelism": options.hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": pod_rules},
        "template": ({"metadata": {"annotations": annotations}} if annotations else {}) | {"spec": pod},
    }
    spec = {
        "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
        "failurePolicy": {
            "maxRestarts": options.max_restarts,
            "restartStrategy": "BlockingRecreate",  # The old pods leave the run folder first.
            "rules": [
                _on_message("mistake", f"exit code {ConfigError.exit_status} ", "FailJobSet"),
                _on_message("disruption", "condition DisruptionTarget", "RestartJobSetAndIgnoreMaxRestarts"),
            ],
        },
        "replicatedJobs": [{"name": "hosts", "replicas": slices, "template": {"spec": job}}],
    }
    manifest = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": metadata, "spec": spec}
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=2**30)


def _limits(device: str, options: argparse.Namespace) -> dict[str, Any]:
    limits: dict[str, Any] = {device: options.devices_per_host} if options.devices_per_host else {}
    limits |= _pairs("--rdma", options.rdma, "[1-9][0-9]*") | _pairs("--resource", options.resource, _AMOUNT)
    if any(key.startswith("hugepages-") for key in limits) and not limits.keys() & {"cpu", "memory"}:
        raise ConfigError("Kubernetes gives huge pages only along with memory or cpu. Add --resource memory=AMOUNT.")
    return limits


def _connect(pod: dict[str, Any], container: dict[str, Any], options: argparse.Namespace) -> None:
    if vars(options)["host-network"]:
        pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}  # The node's DNS knows no pods.
        container["ports"] = [{"containerPort": _PORT, "protocol": "TCP"}]  # Keeps two coordinators off one node.
    if (claim := vars(options)["rdma-claim"]) is not None:
        if not re.fullmatch(_NAME, claim):
            raise ConfigError("--rdma-claim takes the name of a ResourceClaimTemplate, such as all-rdma.")
        pod["resourceClaims"] = [{"name": "rdma", "resourceClaimTemplateName": claim}]
        container.setdefault("resources", {})["claims"] = [{"name": "rdma"}]
    if claim or options.rdma:
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}  # RDMA pins its buffers.


def _pairs(option: str, given: list[str] | None, value: str) -> dict[str, str]:
    if not all(re.fullmatch(f"{_KEY}={value}", pair) for pair in given or ()):
        raise ConfigError(f"{option} takes {OPTIONS[option]['metavar']}: {OPTIONS[option]['help']}.")
    return dict(pair.split("=", 1) for pair in given or ())


def _on_message(name: str, words: str, action: str) -> dict[str, Any]:
    """Every FailJob rule gives the Job the same reason. Only its message tells which one it was."""
    condition = {"onJobFailureReasons": ["PodFailurePolicy"], "onJobFailureMessagePatterns": [words]}
    return {"name": name, "action": action, **condition}


def _on(status: int, action: str) -> dict[str, Any]:
    return {"action": action, "onExitCodes": {"operator": "In", "values": [status]}}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Kubernetes takes more words for numbers or booleans than PyYAML does, such as 1e3 and y."""
        is_plain = re.fullmatch(r"[A-Za-z][A-Za-z0-9_./-]+", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
