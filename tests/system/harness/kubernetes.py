"""A real Kubernetes control plane on loopback, with no node: its controllers make pods, and nothing starts them."""

import json
import secrets
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from harness import servers
from harness.binary import PATIENCE_SECONDS, wait_until

CONTROLLERS = "deployment-controller,replicaset-controller,job-controller,serviceaccount-controller"


def program(name):
    return servers.tool(f"kubernetes/bin/{name}")


@dataclass(frozen=True)
class Kubernetes:
    folder: Path
    namespace: str = "default"

    def call(self, name, *arguments, check=True):
        command = [str(word) for word in (program(name), "--namespace", self.namespace, *arguments)]
        environment = {"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        # The API server only warns of an unknown field, or of a pod template that its pods' policy will refuse.
        assert not check or (ended.returncode == 0 and "Warning" not in ended.stderr), ended.stderr
        return ended

    def kubectl(self, *arguments):
        return self.call("kubectl", *arguments).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def new_namespace(self):
        """One that admits only pods of the strictest security standard."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ["enforce", "warn"]))
        return replace(self, namespace=name)

    def add_secret(self, name, values):
        self.kubectl("create", "secret", "generic", name, *(f"--from-literal={key}={value}" for key, value in values.items()))

    def new_pods(self, label, count):
        """Waits until the controllers have made them."""
        pods = []

        def are_there():
            pods[:] = self.get("pods", "--selector", label, "--field-selector", "status.phase=Pending")["items"]
            return len(pods) == count

        wait_until(are_there)
        return pods

    def report_exit(self, pod, code):
        """As a kubelet would. The time is long past, so that the Job's pause before a retry is over."""
        ended = {"terminated": {"exitCode": code, "finishedAt": "2020-01-01T00:00:00Z"}}
        container = {"name": "dredge", "image": "dredge", "imageID": "", "ready": False, "restartCount": 0, "state": ended}
        status = {"status": {"phase": "Failed" if code else "Succeeded", "containerStatuses": [container]}}
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource", "status", "--type", "merge", "--patch", json.dumps(status))

    def job_end(self, name, condition):
        """Waits for it, and returns its reason."""
        self.kubectl("wait", f"job/{name}", f"--for=condition={condition}", f"--timeout={PATIENCE_SECONDS}s")
        return next(met["reason"] for met in self.get("job", name)["status"]["conditions"] if met["type"] == condition)


@contextmanager
def control_plane(folder, etcd):
    port, token, kubernetes = servers.free_port(), secrets.token_hex(16), Kubernetes(folder)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=folder, check=True, capture_output=True)
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "test", "users": [{"name": "test", "user": {"token": token}}]}
    config["clusters"] = [{"name": "test", "cluster": cluster}]
    config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(config))

    server = [program("kube-apiserver"), f"--etcd-servers={etcd}", "--bind-address=127.0.0.1", f"--secure-port={port}"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [f"--cert-dir={folder}", "--token-auth-file=tokens.csv", "--service-account-issuer=https://127.0.0.1"]
    server += ["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"]
    manager = [program("kube-controller-manager"), f"--kubeconfig={folder}/kubeconfig", f"--controllers={CONTROLLERS}"]
    manager += ["--secure-port=0", "--leader-elect=false"]

    def is_ready():
        return servers.is_listening(port) and kubernetes.call("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0

    (folder / "manager").mkdir()
    with servers.serving(server, folder, {}, is_ready), servers.serving(manager, folder / "manager", {}, lambda: True):
        yield kubernetes
