"""Kubernetes: a job as built-in objects, with one launcher in each pod of an indexed Job."""

import base64
import re
import signal
from typing import Any

import yaml

from headrace.core.credentials import Credentials
from headrace.deploy.deployment import Deployment

Object = dict[str, Any]

_MASTER_PORT, _PROBE_PORT = 6174, 6175
_USER = 10001  # As in the Dockerfile.
_JOB, _CREDENTIALS, _HOME = "/mnt/job", "/mnt/credentials", "/mnt/home"
_STOPPED, _KILLED = 128 + signal.SIGTERM, 128 + signal.SIGKILL
_MEMORY = "4G"
_LOST_PODS = 10  # For each node, before the Job gives up.
_JOIN_SECONDS = 3600  # A pod may have to wait for a node, and then for its image.
_SAVING_SECONDS = 300


def manifests(job: Deployment, objects: list[Object], namespace: str | None) -> str:
    """Each object is named and labelled after the job."""
    metadata = {"name": job.name, "labels": _labels(job)}
    metadata |= {"namespace": namespace} if namespace else {}
    named = [
        {"apiVersion": o["apiVersion"], "kind": o["kind"], "metadata": metadata} | o
        for o in objects
    ]
    return yaml.dump_all(named, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def secret(credentials: Credentials) -> Object:
    """It is immutable, since new files under a running job would split it in two."""
    files = {
        "token": credentials.token.encode(),
        "tls.key": credentials.key,
        "tls.crt": credentials.certificate,
    }
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "immutable": True, "data": data}


def service(job: Deployment) -> Object:
    """A pod is ready only once it has met the others, so its name must resolve before that."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(job),
        "ports": [{"name": "launchers", "port": _MASTER_PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "spec": spec}


def volume_claim(job: Deployment, size: str, storage_class: str | None) -> Object:
    spec: Object = {
        "accessModes": ["ReadWriteMany" if job.nodes > 1 else "ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{size}i"}},
    }
    spec |= {"storageClassName": storage_class} if storage_class else {}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec}


def indexed_job(job: Deployment, image: str, claim: str) -> Object:
    """SIGTERM to one pod saves the job and stops every pod, so that costs no retry. A pod that
    is killed is replaced. Any other failure is one that the launchers could not mend."""
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [_STOPPED]}},
        {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [_KILLED]}},
    ]
    pod = {
        "subdomain": job.name,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _SAVING_SECONDS,
        "shareProcessNamespace": True,  # The pod's own first process then reaps orphans.
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # A Service called "headrace" would set HEADRACE_ variables.
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(job, image)],
        "volumes": [
            {"name": "job", "persistentVolumeClaim": {"claimName": claim}},
            {"name": "credentials", "secret": {"secretName": job.name, "defaultMode": 0o440}},
            {"name": "home", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
        ],
    }
    spec = {
        "completionMode": "Indexed",
        "completions": job.nodes,
        "parallelism": job.nodes,
        # With one limit for all, the delay before a new pod would double for each that stopped.
        "backoffLimitPerIndex": _LOST_PODS,
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": _labels(job)}, "spec": pod},
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}


def _container(job: Deployment, image: str) -> Object:
    fields = {
        "NODE_RANK": "metadata.annotations['batch.kubernetes.io/job-completion-index']",
        "JOB_UID": "metadata.labels['batch.kubernetes.io/controller-uid']",
        "POD_IP": "status.podIP",
    }
    # A container sees all the cores of its node, however few it was given.
    values = {"HOME": _HOME, "OMP_NUM_THREADS": str(max(job.cpus // job.trainers, 1))}
    values |= {} if job.gpus else {"CUDA_VISIBLE_DEVICES": ""}
    launch = job.launch(
        f"--nnodes={job.nodes}",
        f"--master={job.name}-0.{job.name}:{_MASTER_PORT}",
        f"--job-dir={_JOB}/{job.name}",
        f"--credentials={_CREDENTIALS}",
        f"--probe-port={_PROBE_PORT}",
        f"--join-seconds={_JOIN_SECONDS}",
    )
    command, *literal = (text.replace("$", "$$") for text in launch)  # Or $(NAME) is expanded.
    gpus = {"nvidia.com/gpu": job.gpus} if job.gpus else {}
    requests = {"cpu": job.cpus, "memory": f"{job.memory or _MEMORY}i"} | gpus
    return {
        "name": "launcher",
        "image": image,
        "command": ["headrace", command],
        "args": ["--node-rank=$(NODE_RANK)", "--job-id=$(JOB_UID)", "--host=$(POD_IP)", *literal],
        "env": [
            *({"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in fields.items()),
            *({"name": name, "value": value} for name, value in values.items()),
        ],
        "ports": [{"name": "launchers", "containerPort": _MASTER_PORT}],
        "resources": {"requests": requests} | ({"limits": gpus} if gpus else {}),
        "volumeMounts": [
            {"name": "job", "mountPath": _JOB},
            {"name": "credentials", "mountPath": _CREDENTIALS, "readOnly": True},
            {"name": "home", "mountPath": _HOME},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
        "livenessProbe": _probe() | {"failureThreshold": 4},
        "readinessProbe": _probe("--ready"),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            # Or a model that is exported beside the script would silently vanish with its pod.
            "readOnlyRootFilesystem": True,
        },
    }


def _probe(*options: str) -> Object:
    """Kubernetes' own gRPC probes cannot send the job's token."""
    command = ["headrace", "probe", f"--port={_PROBE_PORT}", f"--credentials={_CREDENTIALS}"]
    return {"exec": {"command": [*command, *options]}, "periodSeconds": 30, "timeoutSeconds": 20}


def _labels(job: Deployment) -> dict[str, str]:
    return {"app.kubernetes.io/name": "headrace", "app.kubernetes.io/instance": job.name}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Kubernetes reads more words as numbers and truth values than PyYAML does: 1e3, 0o7, y."""
    plain = re.fullmatch(r"(--)?[A-Za-z/][\w./=-]+", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _text)
