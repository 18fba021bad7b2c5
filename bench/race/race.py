#!/usr/bin/env python3
"""Races dredge against its peers on TPC-H, in turns, and checks what it wrote.

    pip install -r requirements.txt
    python race.py --dredge target/release/dredge [--sail] [JOB ...]

A time is the best of the runs, and memory the worst. dredge is timed as a whole process, its fsync included; a
peer, without its start-up. In merge-dv the peers run merge-scattered, the same change without deletion vectors.
This file imports nothing large, because a child's peak memory starts at its parent's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from jobs import JOBS, Optimize, statement
from process import Run, execute

HERE = Path(__file__).resolve().parent


def script(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-B", str(HERE / name), *map(str, arguments)]


def run(engine: str, name: str, inputs: Path, dredge: str) -> Run:
    """Runs the job on a fresh copy of its table. Data files never change, so hard links make the copy."""
    if engine != "dredge" and name == "merge-dv":
        name = "merge-scattered"
    job, target = JOBS[name], inputs / "out" / engine
    shutil.rmtree(target, ignore_errors=True)
    if job.table:
        shutil.copytree(inputs / job.table, target, copy_function=os.link)
    os.sync()
    if engine != "dredge":
        whole, seconds = execute(script("peers.py", engine, name, inputs, target))
        return Run(float(seconds), whole.peak_mb)
    if isinstance(job, Optimize):
        order = ["--zorder-by", ",".join(job.zorder_by)] if job.zorder_by else []
        return execute([dredge, "optimize", str(target), "--target-size", str(job.file_bytes), *order])[0]
    tables = ["--table", f"bronze={inputs}/large", "--table", f"orders={inputs}/orders"]
    return execute([dredge, "sql", statement(job, str(inputs), str(target)), *tables])[0]


def contest(name: str, inputs: Path, options: argparse.Namespace) -> dict[str, object]:
    peers = ["delta-rs"] + ["sail"] * (options.sail and not isinstance(JOBS[name], Optimize))
    turns = [{e: run(e, name, inputs, options.dredge) for e in ["dredge", *peers]} for _ in range(options.runs)]
    runs = {e: Run(min(t[e].seconds for t in turns), max(t[e].peak_mb for t in turns)) for e in turns[0]}
    check = subprocess.run(
        script("check.py", name, inputs / "out/dredge", inputs / "out/delta-rs"), stdout=subprocess.PIPE, text=True, check=False
    )
    return {
        "job": name,
        "speedup": round(min(runs[p].seconds for p in peers) / runs["dredge"].seconds, 2),
        "memory_share": round(runs["dredge"].peak_mb / min(runs[p].peak_mb for p in peers), 2),
        "faults": (check.stdout.strip() or "the check failed") if check.returncode else None,
        **{engine: f"{r.seconds:.2f} s, {r.peak_mb} MB" for engine, r in runs.items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--dredge", required=True, help="the binary")
    parser.add_argument("--sail", action="store_true", help="race Sail too; it has no OPTIMIZE")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", default="1")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "dredge-race")
    options = parser.parse_args()

    inputs = options.cache.resolve() / f"sf{options.scale}"
    if not (inputs / "done").exists():
        execute(script("inputs.py", inputs, options.scale))
    failed = False
    for name in options.jobs:
        try:
            result = contest(name, inputs, options)
        except ChildProcessError as error:
            result = {"job": name, "speedup": 0, "memory_share": 0, "faults": str(error)}
        failed |= bool(result["faults"])
        print(json.dumps(result), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
