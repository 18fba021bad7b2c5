"""Runs a container's own command and environment as a process.

Three things stand in for a container engine: a volume is a folder, a pod's address is one on loopback, and a host's name
is replaced by such an address.
"""

import base64
import math
import os
import random
import re
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import servers, web
from harness.binary import wait_until


def new_address():
    return "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))


class Container:
    def __init__(self, dredge, words, environment, volumes, hosts):
        """`volumes` maps paths to folders, and `hosts` names to addresses."""

        def local(text):
            for path, folder in volumes.items():
                text = re.sub(rf"(?<![\w/]){re.escape(path)}\b", str(folder), text)
            for name, address in hosts.items():
                text = re.sub(rf"(?<![\w.-]){re.escape(name)}(?=:\d)", address, text)
            return text

        folder = Path(tempfile.mkdtemp(dir=dredge.home))
        self.output, self.log = folder / "stdout", folder / "stderr"
        variables = {name: local(value) for name, value in environment.items()}
        variables |= {"PATH": f"{servers.tool('servers/bin')}:{os.environ['PATH']}", "HOME": str(folder)}
        with open(self.output, "w") as output, open(self.log, "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": log}
            self.process = subprocess.Popen([local(str(word)) for word in words], env=variables, cwd=folder, **streams)
        dredge.started.append(self.process)

    def logs(self, text):
        wait_until(lambda: text in self.log.read_text() or self.process.poll() is not None)
        assert text in self.log.read_text(), self.log.read_text()

    def exit_code(self):
        wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode


def quantity(text):
    number, unit = re.fullmatch(r"(\d+)(\D*)", text).groups()
    return math.ceil(int(number) * {"m": 0.001, "": 1, "Mi": 2**20, "Gi": 2**30}[unit])


class Pod(Container):
    def __init__(self, dredge, kubernetes, pod, hosts=None):
        self.kubernetes, self.pod, self.address = kubernetes, pod, new_address()
        (self.spec,) = pod["spec"]["containers"]
        environment = {}
        for source in self.spec.get("envFrom", []):
            environment |= self.secret(source["secretRef"]["name"])
        environment |= {variable["name"]: self.value(variable) for variable in self.spec["env"]}
        words = [re.sub(r"\$\((\w+)\)", lambda name: environment[name[1]], word) for word in self.spec["args"]]
        volumes = {mount["mountPath"]: self.volume(mount["name"], dredge.home) for mount in self.spec["volumeMounts"]}
        self.spill = volumes["/spill"]
        super().__init__(dredge, [dredge.binary, *words], environment, volumes, hosts or {})

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self.kubernetes.get("secret", name)["data"].items()}

    def value(self, variable):
        match variable.get("valueFrom"):
            case None:
                return variable["value"]
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self.secret(name)[key]
            case {"resourceFieldRef": {"resource": resource}}:
                bound, name = resource.split(".")
                return str(quantity(self.spec["resources"][bound][name]))
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.address
            case {"fieldRef": {"fieldPath": path}}:
                return self.pod["metadata"]["labels"][re.fullmatch(r"metadata\.labels\['(.*)'\]", path)[1]]

    def volume(self, name, parent):
        (volume,) = [volume for volume in self.pod["spec"]["volumes"] if volume["name"] == name]
        folder = Path(tempfile.mkdtemp(dir=parent))
        for key, text in (self.secret(volume["secret"]["secretName"]) if "secret" in volume else {}).items():
            (folder / key).write_text(text)
        return folder

    def port(self, name):
        return next(port["containerPort"] for port in self.spec["ports"] if port["name"] == name)

    def passes(self, probe):
        match self.spec[probe]:
            case {"httpGet": {"path": path, "port": port}}:
                return web.get(f"http://{self.address}:{self.port(port)}{path}").status == 200
            case {"tcpSocket": {"port": port}}:
                with socket.socket() as client:
                    return client.connect_ex((self.address, self.port(port))) == 0

    def await_probes(self, after_logging):
        self.logs(after_logging)
        wait_until(lambda: self.passes("readinessProbe") and self.passes("livenessProbe"), self.process)
