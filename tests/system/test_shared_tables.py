"""Tables that other engines wrote: dredge reads each, and then changes it with every kind of job."""

import csv
import tarfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import spark as delta_spark
from harness.rows import assert_same, bag

TABLES = Path(__file__).resolve().parents[3] / "shared" / "tables"
with open(TABLES / "index.tsv") as index:
    INDEX = {row["name"]: row for row in csv.DictReader(index, delimiter="\t")}

# The word that a table's refusal to be written must hold.
UNWRITABLE = {"table-with-liquid-clustering": "liquid"}

# Spark takes seconds for each, so it reads one table of each kind that has its own way of being written.
READ_BY_SPARK = {
    "cdf-column-mapping-name-mode-3-7",
    "checkpoint-v2-table",
    "data-reader-timestamp-ntz-id-mode",
    "dat-iceberg-compat-v1",
    "dv-partitioned-with-checkpoint",
    "kernel-timestamp-int96",
    "parquet-all-types",
    "v2-json-sidecars-struct-stats-only",
}


@pytest.fixture(params=INDEX)
def name(request):
    return request.param


@pytest.fixture
def expected(name, table, tmp_path):
    """The rows of the table, which this unpacks as t."""
    with tarfile.open(TABLES / f"{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "table").rename(table.path)
    return pq.ParquetFile(tmp_path / "expected.parquet").read()


def test_reading(dredge, expected):
    assert_same(dredge.query("SELECT * FROM t"), expected)


def literal(value):
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'" if isinstance(value, str) else str(value)


def pick_key(rows, table):
    """The position of a column that jobs may freely set, and two of its values; the same twice if it has only one."""
    notes = {field.name: field.metadata for field in table.open().schema().fields}
    formulas = " ".join(note.get("delta.generationExpression", "") for note in notes.values())
    for position, field in enumerate(rows.schema):
        is_plain = pa.types.is_integer(field.type) or pa.types.is_decimal(field.type) or field.type in (pa.string(), pa.large_string())
        is_free = field.name not in formulas and not any("generation" in key or "identity" in key for key in notes[field.name])
        if is_plain and is_free and (found := rows[position].drop_null().unique().sort()):
            return position, found[0].as_py(), found[-1].as_py()
    return None


def steps(expected, table, version):
    """Each statement, and the rows after it."""
    original, columns = bag(expected), [field for field in table.open().schema().fields if "delta.identity.start" not in field.metadata]
    takes_whole_rows = len(columns) == expected.num_columns
    rows, source = original, f"SELECT * FROM t VERSION AS OF {version}"
    yield "OPTIMIZE t", rows
    if key := pick_key(expected, table):
        position, low, high = key
        column = f"`{expected.column_names[position]}`"

        def changed(rows, old, new):
            return Counter(row[:position] + (new,) + row[position + 1 :] if row[position] == old else row for row in rows.elements())

        rows = Counter(row for row in rows.elements() if row[position] != low)
        yield f"DELETE FROM t WHERE {column} = {literal(low)}", rows
        if takes_whole_rows:
            rows = original
            yield f"MERGE INTO t USING ({source}) s ON t.{column} <=> s.{column} WHEN NOT MATCHED THEN INSERT *", rows
        rows = changed(rows, high, low)
        yield f"UPDATE t SET {column} = {literal(low)} WHERE {column} = {literal(high)}", rows
        rows = changed(rows, low, high)
        update = f"WHEN MATCHED THEN UPDATE SET {column} = {literal(high)}"
        yield f"MERGE INTO t USING (SELECT {literal(low)} AS k) s ON t.{column} = s.k {update}", rows
    if takes_whole_rows:
        rows = rows + original
        yield f"INSERT INTO t {source}", rows
    yield "OPTIMIZE t", rows
    if not key:
        yield "DELETE FROM t", Counter()


def test_writing(request, dredge, table, name, expected):
    if name in UNWRITABLE:
        before, column = table.files(), expected.column_names[0]
        merge = "MERGE INTO t USING t s ON false WHEN NOT MATCHED THEN INSERT *"
        for statement in ["OPTIMIZE t", "DELETE FROM t", f"UPDATE t SET {column} = {column}", "INSERT INTO t SELECT * FROM t", merge]:
            assert UNWRITABLE[name] in dredge.sql(statement, code=5).stderr
        assert table.files() == before
        return
    columns = ", ".join(f"`{column}`" for column in expected.column_names)
    statements = list(steps(expected, table, INDEX[name]["version"]))
    for statement, rows in statements:
        dredge.sql(statement)
        # A mistake in a large table shows at the end too.
        if len(expected) < 100_000:
            assert_same(dredge.query(f"SELECT {columns} FROM t"), rows, statement)
    assert_same(table.rows().select(expected.column_names), rows, "by delta-rs")
    if name in READ_BY_SPARK:
        spark = request.getfixturevalue("spark")
        assert_same(spark.sql(f"SELECT {columns} FROM {delta_spark.name(table)}").toArrow(), rows, "by Spark")
