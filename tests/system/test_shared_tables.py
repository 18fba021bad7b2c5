"""Tables that other engines wrote: dredge reads each, and then changes it with every kind of job."""

import csv
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from harness import spark as delta_spark
from harness.rows import assert_same

TABLES = Path(__file__).resolve().parents[3] / "shared" / "tables"
with open(TABLES / "index.tsv") as index:
    INDEX = {row["name"]: row for row in csv.DictReader(index, delimiter="\t")}

# The word that a table's refusal to be written must hold.
UNWRITABLE = {"table-with-liquid-clustering": "liquid"}
# Their logs were edited after Hadoop had taken its checksums, for which Spark refuses them.
EDITED = {"cdc-ict-table", "cdf-column-mapping-name-mode-3-7"}


@pytest.fixture(params=INDEX)
def name(request):
    return request.param


@pytest.fixture
def expected(name, table, tmp_path):
    """The rows of the table, which this unpacks as t."""
    with tarfile.open(TABLES / f"{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "table").rename(table.path)
    for checksum in table.path.glob("_delta_log/.*.crc") if name in EDITED else []:
        checksum.unlink()
    return pq.ParquetFile(tmp_path / "expected.parquet").read()


def test_reading(dredge, expected):
    assert_same(dredge.query("SELECT * FROM t"), expected)


def literal(value):
    return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'" if isinstance(value, str) else str(value)


def given_columns(table):
    """Those that neither a formula nor a counter fills."""
    filled = {"delta.generationExpression", "delta.identity.start"}
    return [field.name for field in table.open().schema().fields if not filled & field.metadata.keys()]


def pick_key(rows):
    """The position of a column with simple literals, and its least and greatest values."""
    for position, kind in enumerate(rows.schema.types):
        is_simple = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or kind in (pa.string(), pa.large_string())
        if is_simple and (found := rows[position].drop_null().unique().sort()):
            return position, found[0].as_py(), found[-1].as_py()
    return None


def zorder_key(table, rows):
    """A column whose values have an order, and that is not a partition column."""
    partitions = table.open().metadata().partition_columns
    plain = (field.name for field in rows.schema if not (pa.types.is_nested(field.type) or pa.types.is_null(field.type)))
    return next((column for column in plain if column not in partitions), None)


def steps(original, columns, version, zorder_by):
    """Each statement, and the rows after it."""
    source = f"SELECT {', '.join(columns)} FROM t VERSION AS OF {version}"
    rows = original
    yield "OPTIMIZE t", rows
    insert = f"WHEN NOT MATCHED THEN INSERT ({', '.join(columns)}) VALUES ({', '.join(f's.{each}' for each in columns)})"
    if key := pick_key(original):
        position, low, high = key
        column, kind = columns[position], original.schema.types[position]

        def has(rows, value):
            return pc.equal(rows[position], pa.scalar(value, kind)).fill_null(False)

        def changed(rows, old, new):
            return rows.set_column(position, rows.field(position), pc.if_else(has(rows, old), pa.scalar(new, kind), rows[position]))

        rows = rows.filter(pc.invert(has(rows, low)))
        yield f"DELETE FROM t WHERE {column} = {literal(low)}", rows
        rows = original
        yield f"MERGE INTO t USING ({source}) s ON t.{column} <=> s.{column} {insert}", rows
        rows = changed(rows, high, low)
        yield f"UPDATE t SET {column} = {literal(low)} WHERE {column} = {literal(high)}", rows
        rows = changed(rows, low, high)
        update = f"WHEN MATCHED THEN UPDATE SET {column} = {literal(high)}"
        yield f"MERGE INTO t USING (SELECT {literal(low)} AS k) s ON t.{column} = s.k {update}", rows
    else:
        yield f"UPDATE t SET {columns[0]} = {columns[0]}", rows
        yield "DELETE FROM t", rows.slice(0, 0)
        yield f"MERGE INTO t USING ({source}) s ON false {insert}", rows
    rows = pa.concat_tables([rows, original])
    yield f"INSERT INTO t ({', '.join(columns)}) {source}", rows
    yield f"OPTIMIZE t ZORDER BY (`{zorder_by}`)" if zorder_by else "OPTIMIZE t", rows


def assert_refused(dredge, table, statement, feature):
    before = table.files()
    assert feature in dredge.sql(statement, code=5).stderr
    assert table.files() == before


def test_writing(dredge, spark, table, name, expected):
    if name in UNWRITABLE:
        column = expected.column_names[0]
        merge = "MERGE INTO t USING t s ON false WHEN NOT MATCHED THEN INSERT *"
        for statement in ["OPTIMIZE t", "DELETE FROM t", f"UPDATE t SET {column} = {column}", "INSERT INTO t SELECT * FROM t", merge]:
            assert_refused(dredge, table, statement, UNWRITABLE[name])
        return
    original = expected.select(given_columns(table))
    columns = [f"`{column}`" for column in original.column_names]
    query = f"SELECT {', '.join(columns)} FROM {delta_spark.name(table)}"
    for statement, rows in steps(original, columns, INDEX[name]["version"], zorder_key(table, original)):
        dredge.sql(statement)
        assert_same(dredge.query(query), rows, statement)
    assert_same(table.rows().select(original.column_names), rows, "by delta-rs")
    # toArrow fails on a null variant in a list.
    batches = spark.sql(query)._collect_as_arrow()
    assert_same(pa.Table.from_batches(batches) if batches else rows.slice(0, 0), rows, "by Spark")


# Each with the versions to read.
FEEDS = {"cdc-ict-table": "1", "cdf-column-mapping-name-mode-3-7": "1", "cdf-table-with-dv": "1, 4", "checkpoint-cdf-table": "3"}


@pytest.mark.parametrize("name", FEEDS)
def test_reading_the_change_feed(dredge, spark, table, name, expected):
    query = f"SELECT * FROM table_changes('{delta_spark.name(table)}', {FEEDS[name]})"
    spark = spark.newSession()
    spark.conf.set("spark.databricks.delta.vacuum.enforceTimeTravelWithinDeletedFileRetentionDuration", "false")
    assert_same(dredge.query(query), spark.sql(query).toArrow())


@pytest.mark.parametrize("name", ["cdf-table-with-dv"])
def test_an_inline_vector_may_be_padded_with_hashes(dredge, expected):
    """Version 5 swaps the vector of rows 0 and 5 for one of row 3, which Spark decodes as another row."""
    changes = dredge.sql("SELECT _commit_version, _change_type, value FROM table_changes('t', 5) ORDER BY 1, 2, 3").rows
    assert [tuple(row.values()) for row in changes] == [(5, "delete", 3), (5, "insert", 0), (5, "insert", 5), (6, "insert", 3)]
