"""Starts and times the race's processes. This imports nothing large, because a child's peak memory starts at its parent's."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Where scripts/install-tools puts things.
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dredge"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: int
    traffic: str = ""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb} MiB{self.traffic}"


def execute(command: list[str]) -> tuple[Run, str]:
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = child.stdout.read() if child.stdout else ""
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise ChildProcessError(f"failed: {' '.join(command)[:300]}")
    return Run(time.perf_counter() - start, usage.ru_maxrss // 1024), output


def script(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-B", str(HERE / name), *map(str, arguments)]


def spark_script(name: str, *arguments: object) -> list[str]:
    """Sail's client and Spark cannot share an environment, so Spark has that of the tests."""
    return [str(TOOLS / "python/bin/python"), *script(name, *arguments)[1:]]


def inputs_at(scale: str, *parts: str) -> Path:
    """Builds the parts that are not there yet."""
    folder = TOOLS / "race" / f"sf{scale}"
    for part in parts:
        if not (folder / f"{part}.done").exists():
            execute(script("inputs.py", folder, scale, part))
            (folder / f"{part}.done").touch()
    return folder


def fresh_copy(inputs: Path, table: str | None, target: Path) -> None:
    """Data files never change, so hard links make the copy."""
    shutil.rmtree(target, ignore_errors=True)
    if table:
        shutil.copytree(inputs / table, target, copy_function=os.link)
    os.sync()
