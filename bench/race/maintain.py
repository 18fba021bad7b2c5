"""Measures a pass over many healthy tables, and opening a table of very many files, beside delta-rs.

dredge is timed as a whole process, and delta-rs without its start-up. This file imports nothing large, because a child's
peak memory starts at its parent's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from process import Run, execute

DELTA_RS = """
import sys, time
from pathlib import Path
from deltalake import DeltaTable
start = time.perf_counter()
for path in sorted(Path(sys.argv[1]).iterdir()):
    table = DeltaTable(path)
    table.optimize.compact(target_size=256 << 20)
    if sys.argv[2] == "vacuum":
        table.vacuum(dry_run=False)
print(time.perf_counter() - start)
"""
ROWS = "SELECT id, CAST(id % {partitions} AS INT) AS p, id * 0.5D AS amount, md5(CAST(id AS STRING)) AS name FROM range(100)"


def delta_rs(lake: Path, then: str) -> Run:
    whole, seconds = execute([sys.executable, "-c", DELTA_RS, str(lake), then])
    return Run(float(seconds), whole.peak_mb)


def sql(dredge: str, lake: Path, script: str) -> None:
    subprocess.run([dredge, "sql", "--warehouse", str(lake), script], check=True, capture_output=True)


def many_tables(dredge: str, folder: Path, count: int) -> None:
    """Each has had three appends and an OPTIMIZE."""
    rows, lake = ROWS.format(partitions=2), folder / "lake"
    sql(dredge, folder, f"CREATE TABLE t PARTITIONED BY (p) AS {rows}; INSERT INTO t {rows}; INSERT INTO t {rows}; OPTIMIZE t")
    for number in range(count):
        shutil.copytree(folder / "t", lake / f"table{number}", copy_function=os.link)
    (ours, jobs), theirs = execute([dredge, "maintain", str(lake)]), delta_rs(lake, "vacuum")
    if jobs:
        raise ValueError(f"the tables were not healthy: {jobs}")
    print(f"{count} tables: dredge {ours.seconds:.2f} s, delta-rs {theirs.seconds:.1f} s; {ours.seconds / theirs.seconds:.1%} of its time")


def large_add(number: int) -> str:
    """A file that is only in the log, and too large for either engine to want to open."""
    low, high = ({"id": number * 10**6 + end, "amount": number + end / 3, "name": f"{number + end:032x}"} for end in (0, 999_999))
    stats = {"numRecords": 10**6, "minValues": low, "maxValues": high, "nullCount": dict.fromkeys(low, 0)}
    partition = 1 + number % 1000
    add = {
        "path": f"p={partition}/part-00000-{number * 2654435761 % 2**32:08x}-{number:027x}.c000.snappy.parquet",
        "partitionValues": {"p": str(partition)},
        "size": 300 << 20,
        "modificationTime": 1_700_000_000_000 + number // 100,
        "dataChange": True,
        "stats": json.dumps(stats, separators=(",", ":")),
    }
    return json.dumps({"add": add}) + "\n"


def many_files(dredge: str, folder: Path, count: int) -> float:
    """Both engines open a checkpoint of `count` files, and find the two that are small."""
    rows, original = ROWS.format(partitions=1), folder / f"original{count}"
    sql(dredge, original, f"CREATE TABLE t PARTITIONED BY (p) TBLPROPERTIES ('delta.checkpointInterval' = '11') AS {rows}")
    for commit in range(10):
        with (original / "t/_delta_log" / f"{commit + 1:020}.json").open("w") as log:
            log.writelines(map(large_add, range(commit, count, 10)))
    sql(dredge, original, f"INSERT INTO t {rows}")
    lakes = [shutil.copytree(original, folder / f"{engine}{count}", copy_function=os.link) for engine in ("dredge", "delta-rs")]
    os.sync()
    (ours, row), theirs = execute([dredge, "optimize", str(lakes[0] / "t"), "--format", "json"]), delta_rs(lakes[1], "stop")
    if json.loads(row)["files_skipped"] != count:
        raise ValueError(f"dredge did not see every file: {row}")
    print(f"{count} files: dredge {ours.seconds:.2f} s, {ours.peak_mb} MiB; delta-rs {theirs.seconds:.2f} s, {theirs.peak_mb} MiB")
    return ours.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dredge", required=True, help="the binary to measure")
    parser.add_argument("--tables", type=int, default=5000)
    parser.add_argument("--files", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        many_tables(options.dredge, Path(folder), options.tables)
        tenth, whole = (many_files(options.dredge, Path(folder), count) for count in (options.files // 10, options.files))
        print(f"ten times the files take {whole / tenth:.1f} times as long")


if __name__ == "__main__":
    main()
