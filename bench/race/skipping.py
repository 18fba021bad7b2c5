"""How many files a point query on the worst of some columns reads, over the fewest that it could.

usage: skipping.py TABLE COLUMN...
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder


def scan(table: Path, columns: str = "*") -> pa.RecordBatchReader:
    reader = QueryBuilder().register("t", DeltaTable(table)).execute(f"SELECT {columns} FROM t")
    return pa.RecordBatchReader.from_stream(reader)


def files(table: Path) -> pa.Table:
    return pa.table(DeltaTable(table).get_add_actions(flatten=True))


def share_read(table: Path, column: str) -> float:
    """The share of the files that a point query on the column cannot skip, averaged over a sample of the rows."""
    values = np.sort([value for batch in scan(table, column) for value in batch[0].to_numpy(zero_copy_only=False)[::53].tolist()])
    low, high = (np.array(files(table)[f"{bound}.{column}"].to_pylist()) for bound in ("min", "max"))
    covered = np.searchsorted(values, high, "right") - np.searchsorted(values, low, "left")
    return float(covered.mean() / len(values))


def read_over_ideal(table: Path, columns: Sequence[str]) -> float:
    return max(share_read(table, column) for column in columns) * float(len(files(table)) ** (1 / len(columns)))


if __name__ == "__main__":
    print(read_over_ideal(Path(sys.argv[1]), sys.argv[2:]))
