"""A real control plane on the loopback of a namespace, and a stand-in for the kubelet.

The API server admits the objects, and the real Job controller makes and replaces the pods. The
stand-in runs each pod's command as a process: as its user, with its variables and volumes, under
its host name and at an address of its own.
"""

import base64
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from headrace.core.credentials import Credentials

from support.hosts import Launcher, Machine, environment
from support.jobs import until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
NAMESPACE = "training"


class ControlPlane:
    """Its namespace admits only pods that meet the `restricted` security standard."""

    def __init__(self, folder, stack):
        self._machine = machine = stack.enter_context(Machine("control", folder, contained=True))
        token, keys = secrets.token_hex(), Credentials(folder / "keys" / "token")
        keys.create()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
        config = {
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": context}],
            "current-context": "it",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self._kubectl = [*machine.enter, "kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache"]

        def daemon(command):
            return stack.enter_context(Launcher(folder, [*machine.enter, *command.split()]))

        daemon("etcd --data-dir=etcd")
        api = daemon(
            "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 "
            "--advertise-address=10.78.1.1 --endpoint-reconciler-type=none --cert-dir=certificates "
            "--service-cluster-ip-range=10.78.0.0/24 --token-auth-file=tokens --watch-cache=false "
            "--service-account-issuer=test --service-account-key-file=keys/tls.crt "
            "--service-account-signing-key-file=keys/tls.key"
        )
        until(lambda: api.code is not None or not self.attempt("get", "--raw=/readyz").returncode)
        assert api.code is None, api.stderr
        self.kubectl("create", "namespace", NAMESPACE)
        self.kubectl("label", "ns", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "default")
        daemon(
            "kube-controller-manager --kubeconfig=kubeconfig --controllers=job "
            "--leader-elect=false --secure-port=0"
        )

    def attempt(self, *args, input=None):
        return subprocess.run([*self._kubectl, *args], input=input, capture_output=True, text=True)

    def kubectl(self, *args, input=None):
        done = self.attempt(*args, input=input)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr  # Not even a warning.
        return done.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))


class Kubelet:
    def __init__(self, plane, network, folder):
        self._plane, self._network, self._folder = plane, network, folder
        self.image = folder / "image"  # The pods' working folder.
        self.shared = folder / "shared"  # For pauses, results and compiled kernels.
        for made in (self.image, self.shared):
            made.mkdir()
            made.chmod(0o777)
        self.pods = {}

    def sync(self):
        """Start the pods that are new, and report those that have ended."""
        for spec in self._plane.get("pods")["items"]:
            name = spec["metadata"]["name"]
            if name not in self.pods:
                self.pods[name] = self._start(spec)
            if spec["status"]["phase"] in ("Pending", "Running"):
                status = self.pods[name].status()
                if status["phase"] != spec["status"]["phase"]:
                    patch = json.dumps({"status": status})
                    self._plane.kubectl("patch", "pod", name, "--subresource=status", "-p", patch)

    def newest(self, index):
        return [pod for pod in self.pods.values() if pod.hostname.endswith(f"-{index}")][-1]

    def _start(self, pod):
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        service = self._plane.get("service", spec["subdomain"])["spec"]
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
        machine = self._network.add(spec["hostname"], f"{spec['hostname']}.{spec['subdomain']}")
        pod["status"]["podIP"] = machine.address

        machine.shell("mount -t tmpfs image /mnt")
        bind = 'mkdir "$2"; mount --bind -o "$3" "$1" "$2"'
        read_only = container["securityContext"].get("readOnlyRootFilesystem")
        machine.shell(bind, self.image, "/mnt/app", "ro" if read_only else "rw")
        machine.shell(bind, self.shared, "/mnt/test", "rw")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            if mount["mountPath"] == "/tmp":  # It could hide Python, or the project.
                continue
            assert mount["mountPath"].startswith("/mnt/")  # Elsewhere it would leave a folder.
            source = self._volume(pod, volumes[mount["name"]])
            machine.shell(bind, source, mount["mountPath"], "ro" if mount.get("readOnly") else "rw")
        return self._network.enter_context(Pod(pod, machine, self.shared))

    def _volume(self, pod, volume):
        claim = volume.get("persistentVolumeClaim")
        name = claim and self._plane.get("pvc", claim["claimName"])["metadata"]["uid"]
        folder = self._folder / (name or f"{pod['metadata']['name']}-{volume['name']}")
        folder.mkdir(exist_ok=True)
        shutil.chown(folder, group=pod["spec"]["securityContext"]["fsGroup"])
        folder.chmod(0o2770)
        if secret := volume.get("secret"):
            for key, value in self._plane.get("secret", secret["secretName"])["data"].items():
                (folder / key).write_bytes(base64.b64decode(value))
                (folder / key).chmod(secret["defaultMode"])
        return folder


class Pod(Launcher):
    def __init__(self, pod, machine, folder):
        spec, [self._container] = pod["spec"], pod["spec"]["containers"]
        self.hostname, self._address = spec["hostname"], machine.address
        user = spec["securityContext"]
        self._env = {entry["name"]: _value(entry, pod) for entry in self._container["env"]}
        of_image = environment("/mnt/test")
        of_image = {k: v for k, v in of_image.items() if k.startswith(("PYTHONPATH", "TEST_"))}
        of_image["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        of_image["HEADRACE_CACHE_DIR"] = "/mnt/test/cache"
        # Python may be in root's home, so the user may read anything.
        self._enter = [*machine.enter, "setpriv", "--clear-groups", "--no-new-privs"]
        self._enter += [f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}"]
        self._enter += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        self._enter += ["env", "-i", "--chdir=/mnt/app"]
        self._enter += [f"{name}={value}" for name, value in (of_image | self._env).items()]
        command = self._container["command"] + self._container["args"]
        super().__init__(folder, [*self._enter, *map(self._expanded, command)])

    def exec(self, *command):
        return subprocess.run([*self._enter, *command], capture_output=True, text=True)

    def passes(self, probe):
        return self.exec(*self._container[probe]["exec"]["command"]).returncode == 0

    def status(self):
        if self.code is None:
            return {"phase": "Running", "podIP": self._address}
        now = datetime.now(UTC).strftime("%FT%TZ")
        ended = {"exitCode": 128 - self.code if self.code < 0 else self.code, "finishedAt": now}
        container = {key: self._container[key] for key in ("name", "image")}
        container |= {"state": {"terminated": ended}, "ready": False}
        return {"phase": "Failed" if self.code else "Succeeded", "containerStatuses": [container]}

    def _expanded(self, text):
        """Kubernetes' rule: $$ is $, and $(NAME) is a variable's value if the pod defines it."""
        reference = r"\$\$|\$\(([^)]*)\)"
        return re.sub(reference, lambda m: "$" if m[0] == "$$" else self._env.get(m[1], m[0]), text)


def _value(variable, pod):
    if "valueFrom" not in variable:
        return variable.get("value", "")
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    part, field, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", path).groups()
    return pod[part][field][key] if key else pod[part][field]
