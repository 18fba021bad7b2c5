"""ALTER, RESTORE, CLONE, CONVERT, GENERATE and VACUUM: dredge and Delta Spark each run them on a copy of one table."""

import json
import os
import re
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.rows import assert_same
from harness.spark import name
from harness.table import LocalTable

UNCHECKED = "SET spark.databricks.delta.retentionDurationCheck.enabled = false"
HARD = "a b#%+=é"

ALTERATIONS = [
    "ADD COLUMNS (note STRING COMMENT 'free text' AFTER k, s.b DATE FIRST)",
    "ALTER COLUMN k COMMENT 'the key'",
    "ALTER COLUMN gone FIRST",
    "ADD CONSTRAINT Known CHECK (k >= 0)",
    "SET TBLPROPERTIES ('delta.columnMapping.mode' = 'name', 'delta.enableTypeWidening' = 'true', 'team' = 'tide')",
    "RENAME COLUMN s.a TO count",
    "DROP COLUMN gone",
    "ALTER COLUMN s.count TYPE BIGINT",
    "CLUSTER BY (k)",
    "UNSET TBLPROPERTIES ('team', 'absent')",
    "DROP CONSTRAINT known",
]


def copy_of(table):
    return LocalTable(shutil.copytree(table.path, table.path.with_name("twin"), symlinks=True))


def latest(table, kind):
    return next(actions[0] for version in reversed(table.versions()) if (actions := table.actions(version, kind)))


def assert_agree(spark, dredge, table, expected):
    """Both engines read `expected` in a table that dredge wrote."""
    assert_same(spark.sql(f"SELECT * FROM {name(table)}").toArrow(), expected, "Spark's rows")
    assert_same(dredge.query(f"SELECT * FROM {name(table)}"), expected, "dredge's rows")


def test_alter_leaves_the_table_that_spark_would(spark, dredge, table):
    dredge.sql("CREATE TABLE t AS SELECT int(id) AS k, named_struct('a', int(id)) AS s, 'x' AS gone FROM range(3)")
    twin = copy_of(table)
    for version, change in enumerate(ALTERATIONS, start=1):
        dredge.sql(f"ALTER TABLE t {change}")
        spark.sql(f"ALTER TABLE {name(twin)} {change}")
        ours, theirs = table.info(version), twin.info(version)
        assert (ours["operation"], set(ours["operationParameters"])) == (theirs["operation"], set(theirs["operationParameters"]))
    assert json.loads(latest(table, "metaData")["schemaString"]) == json.loads(latest(twin, "metaData")["schemaString"])
    for statement in ["DESCRIBE", "SHOW TBLPROPERTIES", "SHOW COLUMNS IN"]:
        expected = [row.asDict() for row in spark.sql(f"{statement} {name(twin)}").collect()]
        ours = dredge.query(f"{statement} t").to_pylist()
        assert ours == expected

    dredge.sql("ALTER TABLE t SET TBLPROPERTIES ('delta.enableRowTracking' = true, 'delta.enableInCommitTimestamps' = true)")
    insert = "INSERT INTO {} VALUES (3, 'new', named_struct('b', NULL, 'count', 5000000000))"
    spark.sql(insert.format(name(table)))
    dredge.sql(insert.format(name(twin)))
    assert_agree(spark, dredge, table, spark.sql(f"SELECT * FROM {name(twin)}").toArrow())
    assert sorted(row[0] for row in spark.sql(f"SELECT _metadata.row_id FROM {name(table)}").collect()) == [0, 1, 2, 3]


def test_restore_clone_truncate_and_vacuum(spark, dredge, table):
    dredge.sql(f"""
        CREATE TABLE t PARTITIONED BY (p) TBLPROPERTIES ('delta.enableDeletionVectors' = true, 'delta.enableChangeDataFeed' = true)
        AS SELECT id, if(id < 10, '{HARD}', NULL) AS p FROM range(20);
        DELETE FROM t WHERE id = 1; UPDATE t SET id = -id WHERE id IN (2, 12); OPTIMIZE t""")
    twin, rows = copy_of(table), dredge.query("SELECT * FROM t VERSION AS OF 1")
    expected = spark.sql(f"RESTORE TABLE {name(twin)} TO VERSION AS OF 1").first().asDict()
    assert expected.items() <= dredge.sql("RESTORE TABLE t TO VERSION AS OF 1").row.items()
    assert table.info(4)["operationMetrics"] == twin.info(4)["operationMetrics"]
    assert_agree(spark, dredge, table, rows)

    for kind in ["shallow", "deep"]:
        clone = LocalTable(table.path.with_name(kind))
        dredge.sql(f"CREATE TABLE {kind} {kind} CLONE t VERSION AS OF 1")
        spark.sql(f"DELETE FROM {name(clone)} WHERE id = 3")
        assert_agree(spark, dredge, clone, dredge.query("SELECT * FROM t WHERE id <> 3"))

    (table.path / "stray #1.parquet").touch()
    spark.sql(UNCHECKED)
    theirs = {row.path for row in spark.sql(f"VACUUM {name(table)} RETAIN 0 HOURS DRY RUN").collect()}
    spark.sql("RESET spark.databricks.delta.retentionDurationCheck.enabled")
    ours = {row["path"] for row in dredge.sql(f"{UNCHECKED}; VACUUM t RETAIN 0 HOURS DRY RUN").rows}
    assert len(ours) > 4 and ours == {path for path in theirs if Path(path.removeprefix("file:")).is_file()}
    assert dredge.sql(f"{UNCHECKED}; VACUUM t RETAIN 0 HOURS").row["files_removed"] == len(ours)
    assert_agree(spark, dredge, table, rows)
    dredge.sql("TRUNCATE TABLE t")
    history = [row.operation for row in spark.sql(f"DESCRIBE HISTORY {name(table)} LIMIT 4").collect()]
    assert history == ["TRUNCATE", "VACUUM END", "VACUUM START", "RESTORE"]
    assert spark.sql(f"SELECT * FROM {name(table)}").isEmpty()


def test_convert_and_generate(spark, dredge, table):
    noon = pa.array([datetime(2030, 1, 2, 12, tzinfo=UTC)] * 2, pa.timestamp("ms", "UTC"))
    parts = {
        "hr=2030-01-02 03%3A00%3A00/p=a b%25": {"k": [1, 2], "x": [1.0, float("nan")], "seen": noon},
        "hr=__HIVE_DEFAULT_PARTITION__/p=é+": {"k": [8, None], "s": [{"n": "abc"}, None]},
    }
    for folder, columns in parts.items():
        (table.path / folder).mkdir(parents=True)
        pq.write_table(pa.table(columns), table.path / folder / "part #0.parquet")
    twin, convert = copy_of(table), "CONVERT TO DELTA parquet.`{}` PARTITIONED BY (hr TIMESTAMP, p STRING)"
    dredge.sql(convert.format(table.url))
    spark.sql(convert.format(twin.url))
    assert_agree(spark, dredge, table, spark.sql(f"SELECT * FROM {name(twin)}").toArrow())
    assert latest(table, "protocol") == latest(twin, "protocol")
    stats = json.loads(next(add["stats"] for add in table.actions(0, "add") if add["partitionValues"]["hr"]))
    assert stats["maxValues"] == {"k": 2, "seen": "2030-01-02T12:00:00.000Z"}

    def manifests():
        return {file: table.read(file) for file in table.files("_symlink_format_manifest") if not file.endswith(".crc")}

    spark.sql(f"GENERATE symlink_format_manifest FOR TABLE {name(table)}")
    expected = manifests()
    shutil.rmtree(table.path / "_symlink_format_manifest")
    dredge.sql("GENERATE symlink_format_manifest FOR TABLE t")
    assert manifests() == expected


def test_a_cleaned_log_keeps_the_sidecars_that_it_needs(spark, dredge, table):
    properties = "'delta.checkpointPolicy' = 'v2', 'delta.checkpointInterval' = '1'"
    dredge.sql(f"CREATE TABLE t TBLPROPERTIES ({properties}) AS SELECT 0 AS k")
    for k, kind in enumerate(["json", "parquet", "json"], start=1):
        spark.sql(f"SET spark.databricks.delta.checkpointV2.topLevelFileFormat = {kind}")
        spark.sql(f"INSERT INTO {name(table)} VALUES ({k})")
    spark.sql("RESET spark.databricks.delta.checkpointV2.topLevelFileFormat")
    long_ago = time.time() - 40 * 86400
    for file in table.files("_delta_log"):
        if not file.endswith(f"{3:020}.json"):
            os.utime(table.path / file, (long_ago, long_ago))
    dredge.sql("VACUUM t")
    assert table.versions() == [2, 3]
    assert sorted(int(found[1]) for file in table.files() if (found := re.search(r"_sidecars/(\d+)\.", file))) == [2, 3]
    moved = copy_of(table)
    assert sorted(row.k for row in spark.sql(f"SELECT k FROM {name(moved)} VERSION AS OF 3").collect()) == [0, 1, 2, 3]
    assert sorted(row["k"] for row in dredge.sql("SELECT k FROM t VERSION AS OF 2").rows) == [0, 1, 2]
