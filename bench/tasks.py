"""Measures what a task costs the coordinator, with as many tasks in flight as a large cluster has.

Each task compacts two tiny files, so that nearly all its cost is planning, scheduling, journalling and committing. A
few workers with many slots stand for many workers.
"""

import argparse
import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from cluster import coordinator, server
from resume import JOB_ID, Warehouse

WORKERS = 8
IDLE_SECONDS = 5
COLUMNS = ", ".join(f"id + {number} AS c{number}" for number in range(16))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mb(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def lay_out(warehouse: Warehouse, partitions: int) -> None:
    warehouse.run(f"CREATE TABLE seed AS SELECT {COLUMNS} FROM range(10)", [])
    seed, table = next((warehouse.folder / "seed").glob("*.parquet")), warehouse.folder / "t"
    for partition in range(partitions):
        (folder := table / f"p={partition}").mkdir(parents=True)
        for name in ("a", "b"):
            shutil.copyfile(seed, folder / f"{name}.parquet")
    warehouse.run(f"CONVERT TO DELTA parquet.`{table}` PARTITIONED BY (p INT)", [])


def measure(warehouse: Warehouse, tasks: int, slots: int) -> None:
    lay_out(warehouse, tasks)
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as servers:
        pid, url = servers.enter_context(coordinator(warehouse.dredge, cores))
        for _ in range(WORKERS):
            servers.enter_context(server(warehouse.dredge, cores, "joined", "worker", "--coordinator", url, f"--slots={slots // WORKERS}"))
        started = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        rested = cpu_seconds(pid)
        seconds, row = warehouse.run("OPTIMIZE t", ["--coordinator", url, *JOB_ID])
        if row["tasks"] != tasks:
            raise ValueError(f"the job should have {tasks} tasks: {row}")
        each, idle = (cpu_seconds(pid) - rested) / tasks, (rested - started) / IDLE_SECONDS / WORKERS
        print(
            f"{tasks} tasks in {seconds:.1f} s: {each * 1000:.2f} ms of CPU each, {peak_mb(pid)} MiB; an idle worker, {idle:.2%} of a core"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dredge", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--tasks", type=int, nargs="+", default=[5_000, 20_000])
    parser.add_argument("--slots", type=int, default=1800, help="of all workers together (default: 200 times nine)")
    options = parser.parse_args()
    for tasks in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            measure(Warehouse(options.dredge.resolve(), Path(folder)), tasks, options.slots)


if __name__ == "__main__":
    main()
