"""A certificate authority of the test's own, made with OpenSSL."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Certificate:
    ca: Path
    cert: Path
    key: Path

    @property
    def variables(self):
        return {"DREDGE_TLS_CA": self.ca, "DREDGE_TLS_CERT": self.cert, "DREDGE_TLS_KEY": self.key}


class Authority:
    def __init__(self, folder):
        self.folder = folder
        self.make("ca")

    def make(self, name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt", *options]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def issue(self, name, hosts="IP:127.0.0.1"):
        """For a server and a client alike."""
        extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={hosts}"]
        self.make(name, "-CA", "ca.crt", "-CAkey", "ca.key", *extensions)
        return Certificate(self.folder / "ca.crt", self.folder / f"{name}.crt", self.folder / f"{name}.key")
