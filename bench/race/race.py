"""Races dredge against its peers, in turns, and checks what it wrote. Prints a line of JSON for each job.

A time is the best of the runs, and memory the worst. dredge is timed as a whole process, its fsync included; a peer,
without its start-up. A peer that takes twice as long as the fastest runs only once. In merge-dv the peers run
merge-scattered, the same change without deletion vectors. Sail has no OPTIMIZE, and Spark is not set up for S3.
"""

import argparse
import json
import shutil
import subprocess
import sys
import uuid
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import slow_s3
from jobs import JOBS, TPCH, Optimize, dredge_arguments
from process import Run, execute, fresh_copy, inputs_at, script, spark_script

PEERS = ["delta-rs", "sail", "spark"]
YARDSTICKS = ["copy", "duckdb"]


@dataclass
class Contest:
    name: str
    inputs: Path
    dredge: str
    relay: slow_s3.Relay | None

    def output(self, engine: str) -> Path:
        return self.inputs / "out" / engine

    def can_run(self, engine: str) -> bool:
        job = JOBS[self.name]
        if engine in YARDSTICKS:
            return isinstance(job, Optimize) and not job.zorder_by and not job.on_s3
        return not (engine == "sail" and isinstance(job, Optimize) or engine == "spark" and job.on_s3)

    def at(self, engine: str, name: str, target: str) -> Run:
        if engine == "dredge":
            return execute([self.dredge, *dredge_arguments(JOBS[name], str(self.inputs), target)])[0]
        whole, seconds = execute((spark_script if engine == "spark" else script)("peers.py", engine, name, self.inputs, target))
        return Run(float(seconds), 0 if engine == "spark" else whole.peak_mb)

    def run(self, engine: str) -> Run:
        name = "merge-scattered" if engine != "dredge" and self.name == "merge-dv" else self.name
        output = self.output(engine)
        fresh_copy(self.inputs, JOBS[name].table, output)
        if not self.relay:
            return self.at(engine, name, str(output))
        url = f"s3://race/{uuid.uuid4().hex}"
        execute(script("slow_s3.py", output, url))
        shutil.rmtree(output)
        self.relay.take_traffic()
        run = replace(self.at(engine, name, url), traffic=self.relay.take_traffic())
        execute(script("slow_s3.py", url, output))
        return run

    def turns(self, rivals: list[str], count: int) -> tuple[dict[str, Run], list[str]]:
        """Each engine's best time and worst memory, and the rivals that failed."""
        runs, failed = {"dredge": [self.run("dredge")]}, []
        for rival in filter(self.can_run, rivals):
            try:
                runs[rival] = [self.run(rival)]
            except ChildProcessError:
                failed.append(rival)
        fastest = min((runs[peer][0].seconds for peer in PEERS if peer in runs), default=0)
        for engine in [engine for engine in runs if engine == "dredge" or runs[engine][0].seconds < 2 * fastest] * (count - 1):
            runs[engine].append(self.run(engine))
        best = {engine: min(each, key=lambda run: run.seconds) for engine, each in runs.items()}
        return {engine: replace(run, peak_mb=max(each.peak_mb for each in runs[engine])) for engine, run in best.items()}, failed

    def result(self, rivals: list[str], count: int) -> dict[str, object]:
        (runs, failed), job = self.turns(rivals, count), JOBS[self.name]
        peers = [peer for peer in PEERS if peer in runs]
        if not peers:
            raise ChildProcessError("no peer finished the job")
        check = subprocess.run(
            script("check.py", self.name, self.output("dredge"), self.output(peers[0])), stdout=subprocess.PIPE, text=True
        )
        leanest = min((runs[peer].peak_mb for peer in peers if peer != "spark"), default=0)
        result: dict[str, object] = {
            "job": self.name,
            "speedup": round(min(runs[peer].seconds for peer in peers) / runs["dredge"].seconds, 2),
            "memory_share": round(runs["dredge"].peak_mb / leanest, 2) if leanest else None,
            "faults": (check.stdout.strip() or "the check failed") if check.returncode else None,
            **{engine: str(run).replace(", 0 MiB", "") for engine, run in runs.items()},
            **dict.fromkeys(failed, "failed"),
        }
        if isinstance(job, Optimize) and job.zorder_by:
            ratio = {engine: execute(script("skipping.py", self.output(engine), *job.zorder_by))[1] for engine in ["dredge", *peers]}
            result["read_over_ideal"] = {engine: round(float(text), 2) for engine, text in ratio.items()}
        return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; all by default")
    parser.add_argument("--dredge", required=True, help="the binary")
    parser.add_argument("--against", default=",".join(PEERS + YARDSTICKS), help="default: %(default)s")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", default="1")
    options = parser.parse_args()
    names = options.jobs or list(JOBS)
    if unknown := set(names) - set(JOBS) or set(options.against.split(",")) - {*PEERS, *YARDSTICKS}:
        parser.error(f"unknown: {', '.join(unknown)}")

    inputs, failed = inputs_at(options.scale, "tpch", *["others"] * any(name not in TPCH for name in names)), False
    for name in names:
        try:
            with slow_s3.serving() if JOBS[name].on_s3 else nullcontext() as relay:
                result = Contest(name, inputs, options.dredge, relay).result(options.against.split(","), options.runs)
        except ChildProcessError as error:
            result = {"job": name, "speedup": 0, "memory_share": 0, "faults": str(error)}
        failed |= bool(result["faults"])
        print(json.dumps(result), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
