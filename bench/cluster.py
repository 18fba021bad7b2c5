"""Measures what a second worker gains, what a cluster costs beside the in-process runner, and what a star join reads.

It needs two idle cores, about ten minutes and 20 GB of disk. Each worker has one thread and is pinned to a core of
its own; the coordinator, the client and the in-process runner share both. The speed-up is judged on every job. The
cost is judged on `long-merge`, which is `merge` on so many copies of the table that it takes a minute in the
process. The exit code is 1 if a target is missed.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import resume
from resume import LOAD, PARTITIONS, Warehouse

SPEEDUP_TARGET = 1.7
COST_TARGET = 0.2
STAR_TARGET = 0.12
SHOPS = 100
STAR_ROWS = 5_000_000

# Each job, and the table that it writes.
JOBS = {
    **resume.JOBS,
    "large-merge": (
        "MERGE INTO t USING (SELECT id + {rows} DIV 20 AS id, p, customer, product, note FROM t WHERE id % 4 = 0) s "
        "ON t.id = s.id WHEN MATCHED THEN UPDATE SET customer = s.customer, note = s.note WHEN NOT MATCHED THEN INSERT *",
        "t",
    ),
    "join": (
        "CREATE TABLE u AS SELECT a.id, a.customer, b.product, md5(a.note) AS note FROM t a JOIN t b ON a.id = b.id + 1",
        "u",
    ),
}
TOTALS = "SELECT count(*) AS n, sum(customer) AS customers FROM t"
STAR = """
CREATE TABLE sales PARTITIONED BY (shop) AS SELECT id, CAST(id * {shops} DIV {rows} AS INT) AS shop, customer FROM t WHERE id < {rows};
CREATE TABLE shops AS SELECT CAST(id AS INT) AS shop, id % 10 AS region FROM range({shops})
"""
STAR_JOIN = "CREATE OR REPLACE TABLE totals AS SELECT region, sum(customer) AS total FROM sales JOIN shops USING (shop) {} GROUP BY region"


@contextmanager
def server(dredge: Path, cores: list[int], ready: str, *arguments: str) -> Iterator[tuple[int, str]]:
    """Yields the server's process id, and the line by which it says that it is ready."""
    command = ["taskset", "-c", ",".join(map(str, cores)), str(dredge), *arguments, "--threads", str(len(cores))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = iter(process.stderr or ())
            line = next((line for line in log if ready in line), None) or sys.exit(f"{arguments[0]} did not start")
            threading.Thread(target=list, args=[log], daemon=True).start()
            yield process.pid, line
        finally:
            process.terminate()
            process.wait()


@contextmanager
def coordinator(dredge: Path, cores: list[int]) -> Iterator[tuple[int, str]]:
    """Yields its process id and its URL."""
    with server(dredge, cores, "listening on", "coordinator", "--listen", "127.0.0.1:0") as (pid, line):
        yield pid, next(word for word in line.split() if word.startswith("http://"))


@contextmanager
def runner(dredge: Path, cores: list[int], workers: int) -> Iterator[list[str]]:
    """Yields the flags that run a job on so many workers, or with none in the process."""
    with ExitStack() as servers:
        if workers == 0:
            yield ["--threads", "2"]
            return
        _, url = servers.enter_context(coordinator(dredge, cores))
        for core in cores[:workers]:
            servers.enter_context(server(dredge, [core], "joined", "worker", "--coordinator", url))
        yield ["--coordinator", url]


def report(name: str, seconds: list[float], most_cost: float) -> bool:
    local, one, two = seconds
    is_met = one / two >= SPEEDUP_TARGET and two / local - 1 <= most_cost
    print(f"{name:12} {local:9.1f}s {one:9.1f}s {two:9.1f}s {one / two:8.2f}x {two / local - 1:+7.0%}  {verdict(is_met)}", flush=True)
    return is_met


def scaling(original: Warehouse, cores: list[int], name: str, rows: int) -> bool:
    """Prints the times of one job, and returns whether the second worker gains enough."""
    sql, table = JOBS[name]
    seconds, checksums = [], []
    for workers in range(3):
        with original.copy() as warehouse:
            with runner(original.dredge, cores, workers) as flags:
                seconds.append(warehouse.run(sql.format(rows=rows), flags)[0])
            checksums.append(warehouse.checksum(table))
    if any(checksum != checksums[0] for checksum in checksums):
        sys.exit(f"the runners left different rows: {sql}")
    return report(name, seconds, math.inf)


def multiply(warehouse: Warehouse, copies: int) -> None:
    """Makes `t` a table of so many links to each of its files, which is far quicker than writing as many rows."""
    table = warehouse.folder / "t"
    shutil.rmtree(table / "_delta_log")
    for file in list(table.glob("*/*.parquet")):
        for number in range(1, copies):
            file.with_name(f"copy-{number}-{file.name}").hardlink_to(file)
    warehouse.run(f"CONVERT TO DELTA parquet.`{table}` PARTITIONED BY (p INT)", [])


def long_merge(original: Warehouse, cores: list[int], rows: int, wanted_seconds: float) -> bool:
    """Prints the times of a long job, and returns whether the second worker gains enough and the cluster costs little enough."""
    sql = JOBS["merge"][0].format(rows=rows)
    with original.copy() as warehouse:
        copies = math.ceil(wanted_seconds / warehouse.run(sql, ["--threads", "2"])[0])
    seconds, totals = [], []
    for workers in range(3):
        with original.copy() as warehouse:
            multiply(warehouse, copies)
            with runner(original.dredge, cores, workers) as flags:
                seconds.append(warehouse.run(sql, flags)[0])
            totals.append(warehouse.run(TOTALS, [])[1])
    if any(total != totals[0] for total in totals):
        sys.exit(f"the runners left different rows: {sql}")
    return report("long-merge", seconds, COST_TARGET)


def star(original: Warehouse, cores: list[int], rows: int) -> bool:
    """Prints what a join to a tenth of a dimension reads, as a share of what a join to all of it does."""
    shares = []
    with original.copy() as warehouse:
        for statement in STAR.format(shops=SHOPS, rows=min(rows, STAR_ROWS)).split(";"):
            warehouse.run(statement, [])
        for workers in (0, 2):
            with runner(original.dredge, cores, workers) as flags:
                whole, tenth = (warehouse.run(STAR_JOIN.format(where), flags)[1]["bytes_read"] for where in ("", "WHERE region = 3"))
            shares.append(tenth / whole)
    is_met = max(shares) <= STAR_TARGET
    print(f"A star join to a tenth reads {shares[0]:.1%} in process and {shares[1]:.1%} on two workers  {verdict(is_met)}")
    return is_met


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dredge", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rows", type=int, default=30_000_000, help="of the table, at about 45 bytes each (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=60, help="of long-merge in the process (default: %(default)s)")
    names = [*JOBS, "long-merge", "star"]
    parser.add_argument("--jobs", nargs="+", choices=names, default=names)
    parser.add_argument("--dir", help="where the tables go (default: the temporary folder)")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("this needs two cores")
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        original = Warehouse(options.dredge.resolve(), Path(folder, "original"))
        original.run(LOAD.format(rows=options.rows, partitions=PARTITIONS), [])
        print(f"Targets: two workers are {SPEEDUP_TARGET} times as fast as one; a long job costs at most {COST_TARGET:.0%} more on them.")
        print(f"{'job':12} {'in process':>10} {'1 worker':>10} {'2 workers':>10} {'speed-up':>9} {'cost':>7}")
        verdicts = [scaling(original, cores, name, options.rows) for name in options.jobs if name in JOBS]
        if "long-merge" in options.jobs:
            verdicts.append(long_merge(original, cores, options.rows, options.seconds))
        if "star" in options.jobs:
            verdicts.append(star(original, cores, options.rows))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
