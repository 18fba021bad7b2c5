"""Runs the dredge binary as a user would, in an environment that holds only what a test gives it."""

import json
import os
import subprocess
import time
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow.parquet as pq

# Only ends a test that hangs.
PATIENCE_SECONDS = 180


def wait_until(condition, process=None):
    """Polls for a state that `process`, if there is one, must reach before it ends."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert not process or process.poll() is None, f"it ended first, with {process.returncode}: {process.communicate()}"
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.002)


@dataclass
class Ended:
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def row(self):
        return self.rows[-1]


def finish(process, code=0, stdin=None):
    stdout, stderr = process.communicate(stdin, timeout=PATIENCE_SECONDS)
    assert process.returncode == code, f"{process.args[1:]} gave exit {process.returncode}, not {code}: {stderr}"
    return Ended(stdout, stderr)


@dataclass(frozen=True)
class Dredge:
    binary: Path
    home: Path
    warehouse: str
    variables: dict = field(default_factory=dict)
    started: list = field(default_factory=list)

    def using(self, warehouse=None, **variables):
        """A variable given as None is unset."""
        return replace(self, warehouse=str(warehouse or self.warehouse), variables=self.variables | variables)

    def start(self, *arguments, **options):
        base = {"PATH": os.environ["PATH"], "HOME": self.home, "DREDGE_WAREHOUSE": self.warehouse, "DREDGE_FORMAT": "json"}
        environment = {name: str(value) for name, value in (base | self.variables).items() if value is not None}
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [str(word) for word in (self.binary, *arguments)]
        self.started.append(subprocess.Popen(command, env=environment, cwd=self.home, text=True, **streams | options))
        return self.started[-1]

    def run(self, *arguments, code=0, stdin=None, **options):
        return finish(self.start(*arguments, **options), code, stdin)

    def sql(self, script, *flags, **options):
        return self.run("sql", script, *flags, **options)

    def query(self, script):
        """The rows as Arrow, which keeps the types that JSON would lose."""
        path = self.home / f"{uuid.uuid4().hex}.parquet"
        self.sql(script, "--output", path)
        rows = pq.ParquetFile(path).read()
        path.unlink()
        return rows

    def kill_all(self):
        for process in self.started:
            process.kill()
            process.wait()
