"""Runs the TPC-H jobs at two scales under one memory limit, and then three jobs that are hard to keep within it."""

import argparse
import json
import shutil
from pathlib import Path

from jobs import TPCH, dredge_arguments
from process import Run, execute, fresh_copy, inputs_at

# Text that compresses little.
NOISE = "sha2(CAST(id AS STRING), 256)"


def hard_jobs(rows: int) -> dict[str, tuple[str, str, int]]:
    """For each: what to set up, the job, and the rows that it must affect."""
    table = f"SELECT id, {NOISE} AS a, md5(CAST(id AS STRING)) AS b, id * 3 AS c FROM range({rows})"
    upsert = "MERGE INTO t USING s ON t.id = s.id WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    source = f"CREATE TABLE s AS SELECT id + {rows // 2} AS id, a, b, c FROM t"
    blobs = "SELECT id, id % 7 AS k, repeat(md5(CAST(id AS STRING)), 32768) AS body FROM range(3000)"
    return {
        "merge-larger-than-memory": (f"CREATE TABLE t AS {table}; {source}", upsert, rows),
        "10000-partitions": ("SELECT 1", "CREATE TABLE p PARTITIONED BY (part) AS SELECT *, id % 10000 AS part FROM s", rows),
        "1mb-rows-create": (f"CREATE TABLE raw AS {blobs}", "CREATE TABLE blobs AS SELECT * FROM raw WHERE id % 10 > 0", 2700),
        "1mb-rows-update": ("SELECT 1", "UPDATE blobs SET body = upper(body) WHERE id % 2 = 1", 1500),
        "1mb-rows-zorder": ("SELECT 1", "OPTIMIZE blobs ZORDER BY (k, id)", 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--dredge", required=True, help="the binary")
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--runs", type=int, default=3, help="of each TPC-H job at each scale")
    parser.add_argument("--scales", nargs=2, default=["1", "10"])
    parser.add_argument("--rows", type=int, default=12_000_000, help="of about 120 bytes, in the source of the large MERGE")
    options = parser.parse_args()

    def dredge(*arguments: str) -> tuple[Run, str]:
        return execute([options.dredge, *arguments, "--memory", options.memory, "--format", "json"])

    def at(name: str, inputs: Path) -> Run:
        """The best time and the worst memory."""
        runs = []
        for _ in range(options.runs):
            fresh_copy(inputs, TPCH[name].table, inputs / "out/dredge")
            runs.append(dredge(*dredge_arguments(TPCH[name], str(inputs), str(inputs / "out/dredge")))[0])
        return Run(min(run.seconds for run in runs), max(run.peak_mb for run in runs))

    for name in [name for name in TPCH if name in (options.jobs or TPCH)]:
        small, large = (at(name, inputs_at(scale, "tpch")) for scale in options.scales)
        print(f"{name}: {small}; {large}; {large.seconds / small.seconds:.1f} times as long", flush=True)
    if options.jobs and "hard" not in options.jobs:
        return
    lake = inputs_at(options.scales[0]) / "hard"
    shutil.rmtree(lake, ignore_errors=True)
    for name, (set_up, job, rows) in hard_jobs(options.rows).items():
        dredge("sql", set_up, "--warehouse", str(lake))
        run, result = dredge("sql", job, "--warehouse", str(lake))
        if json.loads(result)["num_affected_rows"] != rows:
            raise ValueError(f"{name} should affect {rows} rows: {result}")
        print(f"{name}: {run}", flush=True)
    shutil.rmtree(lake)


if __name__ == "__main__":
    main()
