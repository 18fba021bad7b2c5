"""Builds the race's inputs: TPC-H tables laid out the way real tables arrive.

usage: inputs.py FOLDER SCALE
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable, convert_to_deltalake


def read(path: Path) -> pa.Table:
    """Nullable columns, plain strings, no field ids: what a typical writer produces."""
    rows = pq.read_table(path)
    fields = [pa.field(f.name, pa.string() if f.type == pa.string_view() else f.type) for f in rows.schema]
    return rows.cast(pa.schema(fields))


def write_table(path: Path, rows: pa.Table, rows_per_file: int) -> None:
    path.mkdir(parents=True)
    for i, start in enumerate(range(0, rows.num_rows, rows_per_file)):
        pq.write_table(
            rows.slice(start, rows_per_file),
            path / f"part-{i:05}.snappy.parquet",
            compression="snappy",
            store_decimal_as_integer=True,
            store_schema=False,
        )
    convert_to_deltalake(path)


def changes(rows: pa.Table, picked: np.ndarray) -> pa.Table:
    """Whole rows with one column changed, as a change log delivers them, plus a fifth as many inserts."""
    updates = rows.take(picked)
    updates = updates.set_column(15, "l_comment", pa.array(["updated"] * len(picked)))
    inserts = updates.slice(0, len(picked) // 5)
    inserts = inserts.set_column(0, "l_orderkey", pc.add(inserts["l_orderkey"], 10**10))
    return pa.concat_tables([updates, inserts])


def build(home: Path, scale: str) -> None:
    shutil.rmtree(home, ignore_errors=True)
    tpchgen = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run(
        [tpchgen, "parquet", "-s", scale, "--tables", "lineitem,orders", "--output-dir", home / "raw"], check=True, capture_output=True
    )
    rows = read(home / "raw" / "lineitem.parquet")
    write_table(home / "small", rows, 10_003)
    write_table(home / "large", rows, 500_102)
    write_table(home / "orders", read(home / "raw" / "orders.parquet"), 375_000)
    shutil.copytree(home / "large", home / "large-dv", copy_function=os.link)
    DeltaTable(home / "large-dv").alter.set_table_properties({"delta.enableDeletionVectors": "true"})

    n, random = rows.num_rows, np.random.default_rng(7)
    pq.write_table(changes(rows, random.choice(n, n // 100, replace=False)), home / "scattered.parquet")
    head, tail = (random.choice(n // 24, n // 1000, replace=False) for _ in range(2))
    pq.write_table(changes(rows, np.concatenate([head, n - 1 - tail])), home / "ends.parquet")
    (home / "done").touch()


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2])
