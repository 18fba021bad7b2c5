"""Measures what a job id costs and what it saves, for a MERGE, a Z-order and a backfill.

Each round runs a job on fresh copies of one table: without an id, with one, and with one but killed
after nine tenths of that time, and then resumed. Choose --rows so that
a job takes about a minute. The exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

KILL_AT = 0.9
JOURNAL_TARGET = 0.05
RESUME_TARGET = 0.25
PARTITIONS = 64
JOB_ID = ["--job-id", "bench"]

LOAD = """
CREATE TABLE t PARTITIONED BY (p) AS
SELECT id, CAST(id * {partitions} DIV {rows} AS INT) AS p, pmod(xxhash64(id), 1000000) AS customer,
       pmod(xxhash64(id + 1), 5000) AS product, md5(CAST(id AS STRING)) AS note
FROM range({rows})
"""
# Each job, and the table that it writes.
JOBS = {
    "merge": (
        "MERGE INTO t USING (SELECT id FROM range(0, {rows}, 100)) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET customer = t.customer + 1, product = t.product + 1, note = upper(t.note)",
        "t",
    ),
    "zorder": ("OPTIMIZE t ZORDER BY (customer, product)", "t"),
    "backfill": ("CREATE TABLE u PARTITIONED BY (p) AS SELECT id, p, customer + 1 AS customer, product, md5(note) AS note FROM t", "u"),
}


@dataclass
class Warehouse:
    dredge: Path
    folder: Path

    def start(self, sql: str, flags: list[str]) -> subprocess.Popen[str]:
        command = [str(self.dredge), "sql", sql, "--warehouse", str(self.folder), "--format", "json", *flags]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DREDGE_")}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def run(self, sql: str, flags: list[str]) -> tuple[float, dict[str, int]]:
        """The seconds that the whole process took, and the row that it printed."""
        began = time.perf_counter()
        process = self.start(sql, flags)
        printed, _ = process.communicate()
        if process.returncode != 0:
            sys.exit(f"dredge gave exit {process.returncode} for: {sql}")
        return time.perf_counter() - began, json.loads(printed)

    def kill_after(self, seconds: float, sql: str) -> None:
        process = self.start(sql, JOB_ID)
        try:
            process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            process.communicate()

    def checksum(self, table: str) -> dict[str, int]:
        return self.run(f"SELECT count(*) AS n, sum(pmod(xxhash64(id, customer, product, note), 1000003)) AS sum FROM {table}", [])[1]

    @contextmanager
    def copy(self) -> Iterator["Warehouse"]:
        # No job changes a file in place, so links will do.
        folder = shutil.copytree(self.folder, self.folder.with_name("copy"), copy_function=os.link)
        os.sync()
        try:
            yield Warehouse(self.dredge, folder)
        finally:
            shutil.rmtree(folder)


@dataclass
class Round:
    plain: float
    journalled: float
    resumed: float
    tasks: int
    reused: int


def resume(original: Warehouse, sql: str, table: str, full_seconds: float, checksum: dict[str, int]) -> tuple[float, dict[str, int]]:
    """A run that commits before the kill would make its rerun look instant, so it is tried again with an earlier kill."""
    for attempt in range(5):
        with original.copy() as warehouse:
            warehouse.kill_after(full_seconds * KILL_AT ** (attempt + 1), sql)
            if len(list(warehouse.folder.glob("*/_delta_log/*.json"))) > len(list(original.folder.glob("*/_delta_log/*.json"))):
                continue
            measured = warehouse.run(sql, JOB_ID)
            if warehouse.checksum(table) != checksum:
                sys.exit(f"the resumed job left other rows than the uninterrupted one: {sql}")
            return measured
    sys.exit("the job keeps ending before it can be killed; raise --rows")


def measure(original: Warehouse, sql: str, table: str, number: int) -> Round:
    seconds = {}
    # Alternating the order keeps a warming cache from favouring either.
    for has_id in (False, True) if number % 2 == 0 else (True, False):
        with original.copy() as warehouse:
            seconds[has_id], _ = warehouse.run(sql, JOB_ID if has_id else [])
            if has_id:
                checksum = warehouse.checksum(table)
    resumed, result = resume(original, sql, table, seconds[True], checksum)
    return Round(seconds[False], seconds[True], resumed, result["tasks"], result["tasks_reused"])


def report(name: str, rounds: list[Round]) -> bool:
    """Prints the medians, and returns whether they meet both targets."""
    cost = statistics.median(each.journalled / each.plain - 1 for each in rounds)
    share = statistics.median(each.resumed / each.journalled for each in rounds)
    plain, journalled, resumed = (statistics.median(getattr(each, run) for each in rounds) for run in ("plain", "journalled", "resumed"))
    reused = f"{statistics.median_low(each.reused for each in rounds)}/{rounds[0].tasks}"
    is_met = cost < JOURNAL_TARGET and share < RESUME_TARGET
    times = f"{plain:8.2f}s {journalled:8.2f}s {cost:+8.1%} {resumed:8.2f}s {share:8.1%}"
    print(f"{name:9} {times} {reused:>8}  {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dredge", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rows", type=int, default=150_000_000, help="of the table, at about 45 bytes each (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="(default: %(default)s)")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--dir", help="where the tables go (default: the temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        original = Warehouse(options.dredge.resolve(), Path(folder, "original"))
        original.run(LOAD.format(rows=options.rows, partitions=PARTITIONS), [])
        print(
            f"Targets: the journal costs under {JOURNAL_TARGET:.0%}; killed at {KILL_AT:.0%}, a job needs under {RESUME_TARGET:.0%} more."
        )
        print(f"{'job':9} {'no id':>9} {'with id':>9} {'cost':>8} {'resumed':>9} {'share':>8} {'reused':>8}")
        verdicts = []
        for name in options.jobs:
            sql, table = JOBS[name]
            rounds = [measure(original, sql.format(rows=options.rows), table, number) for number in range(options.rounds)]
            verdicts.append(report(name, rounds))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
