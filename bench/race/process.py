"""Times a process, and takes its peak memory."""

import os
import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: int


def execute(command: list[str]) -> tuple[Run, str]:
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    output = child.stdout.read() if child.stdout else ""
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise ChildProcessError(f"failed: {' '.join(command)}")
    return Run(time.perf_counter() - start, usage.ru_maxrss // 1024), output
