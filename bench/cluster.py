"""Measures what a second worker gains, and what a cluster costs beside the in-process runner.

Every worker has one thread, and the in-process runner two, so it needs two idle cores.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from resume import JOBS, LOAD, PARTITIONS, Warehouse


@contextmanager
def server(dredge: Path, *arguments: str) -> Iterator[str]:
    """Yields the first line that the server logs, which it does once it is ready."""
    with subprocess.Popen([str(dredge), *arguments, "--threads", "1"], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline() if process.stderr else ""
        finally:
            process.terminate()


def seconds(original: Warehouse, sql: str, workers: int) -> float:
    with original.copy() as warehouse, ExitStack() as servers:
        if workers == 0:
            return warehouse.run(sql, ["--threads", "2"])[0]
        url = servers.enter_context(server(original.dredge, "coordinator", "--listen", "127.0.0.1:0")).split()[-1]
        for _ in range(workers):
            servers.enter_context(server(original.dredge, "worker", "--coordinator", url))
        return warehouse.run(sql, ["--coordinator", url])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dredge", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rows", type=int, default=150_000_000, help="of the table (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        original = Warehouse(options.dredge.resolve(), Path(folder, "original"))
        original.run(LOAD.format(rows=options.rows, partitions=PARTITIONS), [])
        for name, (sql, _) in JOBS.items():
            local, one, two = (seconds(original, sql.format(rows=options.rows), workers) for workers in range(3))
            print(
                f"{name:9} in process {local:.1f} s; two workers {two / local - 1:+.0%}, and {one / two:.2f} times as fast as one",
                flush=True,
            )


if __name__ == "__main__":
    main()
