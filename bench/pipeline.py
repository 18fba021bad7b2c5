"""Measures a three-hop pipeline on TPC-H's lineitem: landing files to bronze, silver and gold.

The latest 1% of the rows, by shipping date, are held back. Each round loads the rest, lands those, and times that
refresh, a run with nothing new, and a full refresh of all three tables. Then a continuous run is given the same rows
file by file. Times are of the whole process. The exit code is 1 if a target is missed.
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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REFRESH_TARGET = 0.10
IDLE_TARGET = 0.2
LATENCY_TARGET = 2.0
INTERVAL = 1.0
LATE_FILES = 5

GOLD = """SELECT month, l_returnflag, l_linestatus, count(*) AS items, sum(l_quantity) AS quantity, sum(charge) AS charge
      FROM silver GROUP BY month, l_returnflag, l_linestatus"""
PIPELINE = f"""
warehouse: lake
tables:
  bronze:
    from: {{path: landing, format: parquet}}
  silver:
    sql: >
      SELECT *, CAST(date_trunc('MONTH', l_shipdate) AS DATE) AS month, l_extendedprice * (1 - l_discount) * (1 + l_tax) AS charge
      FROM bronze
    partition_by: [month]
    expect:
      - {{name: positive, check: l_quantity > 0, on_fail: quarantine}}
  gold:
    sql: >
      {GOLD}
"""


@dataclass
class Project:
    dredge: Path
    folder: Path

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DREDGE_")}
        command = [str(self.dredge), *arguments, "--format", "json", "--warehouse", "lake"]
        return subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, text=True)

    def run(self, *arguments: str) -> tuple[float, list[dict[str, Any]]]:
        began = time.perf_counter()
        process = self.start(*arguments)
        printed, _ = process.communicate()
        if process.returncode != 0:
            sys.exit(f"dredge gave exit {process.returncode} for: {' '.join(arguments)}")
        return time.perf_counter() - began, [json.loads(line) for line in printed.splitlines()]

    def land(self, name: str) -> None:
        os.link(self.folder / name, self.folder / "landing" / name)

    def load_history(self) -> None:
        for name in ("lake", "landing"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / "landing").mkdir()
        self.land("history.parquet")
        self.run("backfill", "pipeline.yaml")

    def check_gold(self, rows: int) -> None:
        _, have = self.run("sql", "SELECT * FROM gold ORDER BY 1, 2, 3")
        _, want = self.run("sql", f"{GOLD} ORDER BY 1, 2, 3")
        if have != want or sum(row["items"] for row in have) != rows:
            sys.exit("gold differs from its query")


def prepare(project: Project, scale: float) -> int:
    """Writes the landing files, and returns the number of rows in lineitem."""
    generator = shutil.which("tpchgen-cli", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if generator is None:
        sys.exit("tpchgen-cli is missing: run this through scripts/bench pipeline")
    subprocess.run([generator, "parquet", "-s", str(scale), "--tables", "lineitem", "--output-dir", project.folder], check=True)
    (project.folder / "pipeline.yaml").write_text(PIPELINE)
    source = "parquet.`lineitem.parquet`"
    _, days = project.run("sql", f"SELECT l_shipdate AS day, count(*) AS n FROM {source} GROUP BY 1 ORDER BY 1 DESC")
    rows, late = sum(int(day["n"]) for day in days), 0
    for day in days:
        late += day["n"]
        if late >= rows / 100:
            break
    is_late = f"l_shipdate >= DATE '{day['day']}'"
    files = {"history": f"NOT {is_late}", "late": is_late}
    files |= {f"late-{part}": f"{is_late} AND l_partkey % {LATE_FILES} = {part}" for part in range(LATE_FILES)}
    for name, condition in files.items():
        project.run("sql", f"SELECT * FROM {source} WHERE {condition}", "--output", f"{name}.parquet")
    print(f"{rows} rows, of which {late} come late", flush=True)
    return rows


def refreshes(project: Project, rows: int) -> tuple[float, float, float]:
    """The seconds for the late rows, for nothing, and for everything."""
    project.load_history()
    project.land("late.parquet")
    late, _ = project.run("backfill", "pipeline.yaml")
    project.check_gold(rows)
    idle, results = project.run("backfill", "pipeline.yaml")
    if any(result["version"] is not None for result in results):
        sys.exit("a run with nothing new committed")
    return late, idle, project.run("backfill", "pipeline.yaml", "--full-refresh", "--select", "bronze")[0]


def latencies(project: Project, rows: int) -> list[float]:
    """For each late file, the seconds until gold has committed it."""
    project.load_history()
    seconds = []
    with project.start("backfill", "pipeline.yaml", "--continuous", "--interval", f"{INTERVAL}s") as process:
        try:
            for part in range(LATE_FILES):
                # Files land at different points between two polls.
                time.sleep(INTERVAL * (1 + part / LATE_FILES))
                landed = time.perf_counter()
                project.land(f"late-{part}.parquet")
                next(line for line in process.stdout or [] if json.loads(line)["name"] == "gold")
                seconds.append(time.perf_counter() - landed)
        finally:
            process.terminate()
    project.check_gold(rows)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dredge", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--scale", type=float, default=1, help="of TPC-H (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="whose medians count (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(options.dredge.resolve(), Path(folder))
        rows = prepare(project, options.scale)
        late, idle, full = map(statistics.median, zip(*(refreshes(project, rows) for _ in range(options.rounds)), strict=True))
        slowest = max(latencies(project, rows))
    print(f"1% new rows  {late:.3f} s, which is {late / full:.1%} of a full refresh's {full:.2f} s (target {REFRESH_TARGET:.0%})")
    print(f"nothing new  {idle:.3f} s (target {IDLE_TARGET} s)")
    print(f"continuous   {slowest:.2f} s at most to gold, polling every {INTERVAL} s (target {INTERVAL + LATENCY_TARGET} s)")
    sys.exit(late / full > REFRESH_TARGET or idle > IDLE_TARGET or slowest > INTERVAL + LATENCY_TARGET)


if __name__ == "__main__":
    main()
