"""Builds the race's inputs, laid out the way real tables arrive. Only the TPC-H ones grow with the scale.

usage: inputs.py FOLDER SCALE tpch|others
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from deltalake import DeltaTable, convert_to_deltalake
from jobs import LINE_KEYS, SMALL_MERGES
from process import spark_script


def read(path: Path, rows_per_file: int) -> Iterable[pa.Table]:
    """Nullable columns, plain strings, no field ids: what a typical writer produces."""
    for batch in pq.ParquetFile(path).iter_batches(rows_per_file):
        fields = [pa.field(f.name, pa.string() if f.type == pa.string_view() else f.type) for f in batch.schema]
        yield pa.table(batch).cast(pa.schema(fields))


def slices(rows: pa.Table, rows_per_file: int) -> Iterable[pa.Table]:
    return (rows.slice(start, rows_per_file) for start in range(0, rows.num_rows, rows_per_file))


def write_table(path: Path, files: Iterable[pa.Table]) -> None:
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    for number, rows in enumerate(files):
        pq.write_table(rows, path / f"part-{number:05}.snappy.parquet", store_decimal_as_integer=True, store_schema=False)
    convert_to_deltalake(path)


def replaced(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return rows.set_column(rows.schema.get_field_index(name), name, values)


def save_changes(home: Path, name: str, updates: pa.Table, key: str = "l_orderkey") -> None:
    """Whole rows, as a change log delivers them, plus a fifth as many inserts."""
    inserts = updates.slice(0, updates.num_rows // 5)
    inserts = replaced(inserts, key, pc.add(inserts[key], 10**10))
    pq.write_table(pa.concat_tables([updates, inserts]), home / "changes" / f"{name}.parquet")


def commented(rows: pa.Table) -> pa.Table:
    return replaced(rows, "l_comment", pa.repeat("updated", rows.num_rows))


def lineitem(home: Path) -> ds.Dataset:
    return ds.dataset(sorted((home / "large").glob("*.parquet")))


def tpch(home: Path, scale: str) -> None:
    tpchgen, raw = Path(sys.executable).with_name("tpchgen-cli"), home / "raw"
    subprocess.run([tpchgen, "parquet", "-s", scale, "--tables", "lineitem,orders", "--output-dir", raw], check=True, capture_output=True)
    write_table(home / "small", read(raw / "lineitem.parquet", 10_003))
    write_table(home / "large", read(raw / "lineitem.parquet", 500_102))
    write_table(home / "orders", read(raw / "orders.parquet", 375_000))
    shutil.rmtree(raw)
    shutil.rmtree(home / "large-dv", ignore_errors=True)
    shutil.copytree(home / "large", home / "large-dv", copy_function=os.link)
    DeltaTable(home / "large-dv").alter.set_table_properties({"delta.enableDeletionVectors": "true"})

    rows, random = lineitem(home), np.random.default_rng(7)
    n = rows.count_rows()
    save_changes(home, "scattered", commented(rows.take(random.choice(n, n // 100, replace=False))))
    head, tail = (random.choice(n // 24, n // 1000, replace=False) for _ in range(2))
    save_changes(home, "ends", commented(rows.take(np.concatenate([head, n - 1 - tail]))))


def more_merges(home: Path, random: np.random.Generator) -> None:
    rows = lineitem(home).to_table()
    n = rows.num_rows
    updates, donors = (rows.take(random.choice(n, n // 100, replace=False)) for _ in range(2))
    for key in LINE_KEYS:
        donors = replaced(donors, key, updates[key])
    save_changes(home, "every-column", donors)
    save_changes(home, "half", commented(rows.take(random.choice(n, n * 5 // 12, replace=False))))
    write_table(home / "recent", slices(rows.slice(0, n // 5), n // 60))
    for number in range(SMALL_MERGES):
        near = random.integers(n // 5 - 2000) + random.choice(2000, 100, replace=False)
        save_changes(home, f"small-{number}", commented(rows.slice(near.min(), 2000).take(near - near.min())))


def wide(home: Path, random: np.random.Generator, n: int = 300_000) -> None:
    words = pa.array([f"value {number:x} of a kind" for number in range(5000)])
    kinds = [
        lambda: random.integers(100, size=n, dtype=np.int32),
        lambda: random.integers(10**6, size=n),
        lambda: random.random(n).round(2),
        lambda: words.take(random.integers(20, size=n)),
        lambda: words.take(pa.array(random.integers(5000, size=n), mask=random.random(n) < 0.8)),
        lambda: random.random(n) < 0.1,
    ]
    rows = pa.table({"id": np.arange(n), **{f"c{number}": kinds[number % len(kinds)]() for number in range(299)}})
    write_table(home / "wide", slices(rows, 10_000))
    updates = rows.take(random.choice(n, n // 100, replace=False))
    save_changes(home, "wide", replaced(updates, "c1", pc.add(updates["c1"], 1)), "id")


def points(home: Path, random: np.random.Generator, n: int = 2_000_000) -> None:
    kinds = {
        "uniform": lambda: random.integers(10**9, size=n),
        "skewed": lambda: (random.random(n) ** 4 * 10**9).astype(np.int64),
        "prefixed": lambda: pc.binary_join_element_wise("https://example.org/", pa.array(random.integers(10**9, size=n)).cast("str"), ""),
    }
    for name, values in kinds.items():
        write_table(home / name, slices(pa.table({"x": values(), "y": values(), "weight": random.random(n)}), n // 10))


def others(home: Path) -> None:
    for build in (more_merges, wide, points):
        build(home, np.random.default_rng(8))
    for folder in ("events", "changes/events.parquet"):
        shutil.rmtree(home / folder, ignore_errors=True)
    subprocess.run(spark_script("events.py", home), check=True)


if __name__ == "__main__":
    folder, scale, part = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    (folder / "changes").mkdir(parents=True, exist_ok=True)
    if part == "tpch":
        tpch(folder, scale)
    else:
        others(folder)
