"""dredge and Delta Spark run the same statements on twin tables of awkward values, and must agree."""

import datetime as dt
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

from harness.rows import assert_same, bag
from harness.spark import name
from harness.table import LocalTable

NAN, INFINITY, LONG = float("nan"), float("inf"), "é" * 40
MOMENT = dt.datetime(2030, 1, 2, 3, 4, 5)
MOMENTS = [MOMENT.replace(microsecond=micros) for micros in (1, 999, 999_999)] + [dt.datetime(1969, 12, 31, 23, 59, 59, 999_500), None]
HUGE = "9" * 20 + "." + "9" * 18

# Each column cycles through its values.
COLUMNS = {
    "part": (pa.string(), ["plain", "a b/c=d", "100%:é#?+", None]),
    "flag": (pa.bool_(), [True, False, None]),
    "tiny": (pa.int8(), [-128, 127, None]),
    "small": (pa.int16(), [-32768, 32767, None]),
    "number": (pa.int32(), [-(2**31), 2**31 - 1, None, 0, 7]),
    "big": (pa.int64(), [-(2**63), 2**63 - 1, 2**53 + 1]),
    "single": (pa.float32(), [0.1, NAN, None, -INFINITY, 1.1]),
    "real": (pa.float64(), [1.5, NAN, -0.0, None, INFINITY, 1e-300, 0.0]),
    "price": (pa.decimal128(9, 2), [Decimal("-0.01"), Decimal("9999999.99"), None]),
    "exact": (pa.decimal128(38, 18), [Decimal(HUGE), Decimal("-" + HUGE), Decimal("1.000000000000000001"), None, Decimal(1)]),
    "text": (pa.string(), ["", LONG + "a", LONG + "z", None, "\U0010ffff" * 40, 'quote"\\\n', "a" * 31 + "😀😀"]),
    "bytes": (pa.binary(), [b"", b"\x00\xff", None]),
    "day": (pa.date32(), [dt.date(1600, 1, 1), dt.date(9999, 12, 31), None]),
    "moment": (pa.timestamp("us", "UTC"), MOMENTS),
    "wall": (pa.timestamp("us"), MOMENTS),
    "dotted.name": (pa.int32(), [1, 2, 3, 4, 5]),
    "point": (
        pa.struct({"x": pa.int32(), "inner": pa.struct({"y": pa.string()})}),
        [{"x": 1, "inner": {"y": "a"}}, None, {"x": None, "inner": None}, {"x": 9, "inner": {"y": None}}, {"x": -4, "inner": {"y": "z"}}],
    ),
    "items": (pa.list_(pa.struct({"n": pa.int64()})), [[], None, [{"n": 1}, None, {"n": None}]]),
    "labels": (pa.map_(pa.string(), pa.list_(pa.int32())), [[], None, [("a", [1, None]), ("b", None)]]),
}

CHANGES = """ON t.id = s.id
    WHEN MATCHED AND s.id % 4 = 0 THEN DELETE
    WHEN MATCHED AND s.id % 4 = 1 THEN UPDATE SET point.x = 77, text = upper(s.text), part = 'plain'
    WHEN MATCHED THEN UPDATE SET *
    WHEN NOT MATCHED THEN INSERT *
    WHEN NOT MATCHED BY SOURCE AND t.id > 100 THEN UPDATE SET flag = NOT t.flag"""
MODE = "SET spark.sql.sources.partitionOverwriteMode = "

# The nth makes version n; dredge writes a checkpoint at the tenth.
STEPS = {
    "create": "CREATE TABLE {t} USING delta PARTITIONED BY (part) AS SELECT * FROM {source} WHERE id < 10",
    "overwrite": "INSERT OVERWRITE {t} SELECT * FROM {source} WHERE id < 30",
    "insert": "INSERT INTO {t} SELECT * FROM {source} WHERE id BETWEEN 30 AND 59",
    "dynamic": MODE + "dynamic; INSERT OVERWRITE {t} SELECT * FROM {source} WHERE id % 4 = 3 AND id > 90;" + MODE + "static",
    "replace where": "INSERT INTO {t} REPLACE WHERE id BETWEEN 50 AND 69 SELECT * FROM {source} WHERE id BETWEEN 55 AND 69",
    "compact": "OPTIMIZE {t}",
    "merge": "MERGE INTO {t} t USING (SELECT * FROM {source} WHERE id BETWEEN 60 AND 89) s " + CHANGES,
    "update": "UPDATE {t} SET price = price - 1, moment = moment + INTERVAL 1 HOUR WHERE real > 1",
    "delete": "DELETE FROM {t} WHERE id % 11 = 0",
    "zorder": "OPTIMIZE {t} ZORDER BY (text, point.x)",
    "checkpoint": "INSERT INTO {t} SELECT * FROM {source} WHERE id = 90",
}

FILTERS = [
    *("real > 1e308", "real = double('NaN')", "real <= 0", "single = float(0.1)", "single > 2", "single < -1e30"),
    *("big = 9007199254740993", "price = 9999999.99", f"exact = {HUGE}", "exact = 1.000000000000000001", "exact < -1"),
    *(f"text = '{LONG}z'", f"text > '{LONG}b'", "text >= '" + "\U0010ffff" * 40 + "'", "text = '" + "a" * 31 + "😀😀'", "text = ''"),
    *("moment = TIMESTAMP '2030-01-02 03:04:05.999999'", "moment > TIMESTAMP '2030-01-02 03:04:05.000500'"),
    *("wall = TIMESTAMP_NTZ '1969-12-31 23:59:59.9995'", "wall = TIMESTAMP_NTZ '2030-01-02 03:04:05.000999'", "day > DATE '9000-01-01'"),
    *("`dotted.name` = 5", "point.x IS NULL", "point.inner.y = 'z'", "point IS NULL", "items IS NULL", "labels IS NOT NULL"),
]


def awkward_rows(count):
    cycled = {column: pa.array([cycle[row % len(cycle)] for row in range(count)], kind) for column, (kind, cycle) in COLUMNS.items()}
    return pa.table({"id": range(count), **cycled})


@pytest.fixture(scope="module")
def twins(new_dredge, spark):
    dredge = new_dredge()
    ours, theirs = (LocalTable(Path(dredge.warehouse, folder)) for folder in ["t", "theirs"])
    pq.write_table(awkward_rows(120), dredge.home / "source.parquet")
    source = f"parquet.`{dredge.home / 'source.parquet'}`"
    for step in STEPS.values():
        dredge.sql(step.format(t=name(ours), source=source))
        for statement in step.format(t=name(theirs), source=source).split(";"):
            spark.sql(statement)
    assert ours.versions() == theirs.versions() == list(range(len(STEPS)))
    return SimpleNamespace(dredge=dredge, ours=ours, theirs=theirs, source=source)


each_step = pytest.mark.parametrize("version", range(len(STEPS)), ids=STEPS)


@each_step
def test_every_engine_reads_what_spark_would_have_written(twins, spark, version):
    expected = twins.theirs.rows(version=version)
    assert_same(spark.sql(f"SELECT * FROM {name(twins.ours)} VERSION AS OF {version}").toArrow(), expected, "by Spark")
    assert_same(twins.ours.rows(version=version), expected, "by delta-rs")
    assert_same(twins.dredge.query(f"SELECT * FROM t VERSION AS OF {version}"), expected, "by dredge")
    assert_same(twins.dredge.query(f"SELECT * FROM theirs VERSION AS OF {version}"), expected, "Spark's, by dredge")


@each_step
def test_commit_info_is_spelled_as_sparks(twins, version):
    ours, theirs = twins.ours.info(version), twins.theirs.info(version)
    assert ours["operation"] == theirs["operation"]
    for section in ["operationParameters", "operationMetrics"]:
        assert sorted(ours[section]) == sorted(theirs[section]), section
    for metric, count in theirs["operationMetrics"].items():
        # How many rows are copied depends on which of them share a file.
        if "Rows" in metric and "Copied" not in metric and (ours["operation"], metric) != ("MERGE", "numOutputRows"):
            assert ours["operationMetrics"][metric] == count, metric


@pytest.mark.parametrize("command", ["HISTORY", "DETAIL"])
def test_describe_has_sparks_columns(twins, spark, command):
    statement = f"DESCRIBE {command} {name(twins.ours)}"
    assert list(twins.dredge.sql(statement).row) == spark.sql(statement).columns


def test_spark_goes_on_from_dredges_checkpoint(twins, spark, dredge, table):
    for file in twins.ours.files():
        if not file.endswith(".json") or file.endswith("10.json"):
            (table.path / file).parent.mkdir(parents=True, exist_ok=True)
            (table.path / file).write_bytes(twins.ours.read(file))
    rows = twins.theirs.rows()
    assert_same(table.rows(), rows, "by delta-rs")
    spark.sql(f"DELETE FROM {name(table)} WHERE id < 20")
    spark.sql(f"INSERT INTO {name(table)} SELECT * FROM {twins.source} WHERE id < 5")
    dredge.sql("OPTIMIZE t")
    expected = [row for row in bag(rows).elements() if row[0] >= 20] + list(bag(awkward_rows(5).select(rows.column_names)))
    assert_same(dredge.query("SELECT * FROM t").select(rows.column_names), expected, "by dredge")
    assert_same(spark.sql(f"SELECT * FROM {name(table)}").toArrow().select(rows.column_names), expected, "by Spark")


def test_skipping_by_dredges_statistics_loses_no_row(twins, spark, dredge, table):
    # Three rows to a file make the bounds tight, and put NaN beside numbers.
    dredge.sql(f"CREATE TABLE t PARTITIONED BY (file) AS SELECT *, id DIV 3 AS file FROM {twins.source} WHERE id < 15")
    verdicts = ", ".join(f"{condition} AS passes_{number}" for number, condition in enumerate(FILTERS))
    truth = spark.sql(f"SELECT id, {verdicts} FROM {twins.source} WHERE id < 15").collect()
    wrong = []
    for number, condition in enumerate(FILTERS):
        expected, query = bag((row.id,) for row in truth if row[1 + number]), f"SELECT id FROM {name(table)} WHERE {condition}"
        assert expected, condition
        found = {"Spark": spark.sql(query).toArrow(), "dredge": dredge.query(query)}
        wrong += [f"{condition}, by {engine}" for engine, rows in found.items() if bag(rows) != expected]
    assert not wrong, "\n".join(wrong)


def test_spark_finds_a_nan_in_a_copied_chunk(spark, dredge, table):
    # delta-rs leaves NaN out of a footer's bounds, and Spark trusts them.
    write_deltalake(table.url, pa.table({"id": range(20_000), "real": [NAN, *[1.5] * 19_999], "n": [0] * 20_000}))
    assert dredge.sql("UPDATE t SET n = 1 WHERE id = 7").row["bytes_copied"] > 0
    assert_same(spark.sql(f"SELECT id FROM {name(table)} WHERE real > 50").toArrow(), [(0,)])


def test_partition_values_of_every_type(twins, spark, dredge, table):
    columns = "part, flag, tiny, big, real, price, exact, day, moment, wall"
    rows = f"SELECT id, {columns} FROM {twins.source} WHERE id < 7"
    dredge.sql(f"CREATE TABLE t PARTITIONED BY ({columns}) AS {rows}")
    expected = spark.sql(rows).toArrow()
    assert_same(spark.sql(f"SELECT * FROM {name(table)}").toArrow(), expected, "by Spark")
    spark.sql(f"INSERT INTO {name(table)} {rows}")
    # Both engines' spellings of a value are one partition.
    assert dredge.sql("OPTIMIZE t").row["files_added"] == 7
    assert_same(dredge.query("SELECT * FROM t"), pa.concat_tables([expected] * 2), "by dredge")


def test_recent_spark_commits_on_s3_draw_a_warning(twins, direct, s3_table):
    s3_table.upload(twins.theirs)
    assert "Spark has recently written" in direct.sql("DELETE FROM t WHERE id = 1").stderr
    assert direct.sql("SELECT count(*) FROM t; CREATE TABLE u AS SELECT 1 AS n; INSERT INTO u VALUES (2)").stderr == ""
