"""ALTER, RESTORE, CLONE, CONVERT, GENERATE and VACUUM: dredge and Delta Spark each run them on a copy of one table."""

import json
import os
import re
import shutil
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness import cluster
from harness.rows import assert_same
from harness.servers import BUCKET
from harness.spark import name
from harness.table import LocalTable, S3Table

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


def protocol(table):
    return {key: set(value) if isinstance(value, list) else value for key, value in latest(table, "protocol").items()}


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
        assert protocol(table) == protocol(twin), change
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


def test_history_and_detail_are_sparks(spark, dredge, table):
    dredge.sql("CREATE TABLE t (k INT, p STRING) PARTITIONED BY (p) COMMENT 'tides' TBLPROPERTIES ('delta.enableChangeDataFeed' = true)")
    spark.sql(f"INSERT INTO {name(table)} VALUES (1, 'a'), (2, 'b')")
    dredge.sql("DELETE FROM t WHERE k = 1; ALTER TABLE t ADD COLUMN v INT")
    # A bucket's file times are whole seconds, so commits share them.
    for version in table.versions():
        os.utime(table.path / f"_delta_log/{version:020}.json", (1_700_000_000, 1_700_000_000))
    moved = copy_of(table)
    for statement in ["DESCRIBE HISTORY", "DESCRIBE DETAIL"]:
        ours, theirs = dredge.query(f"{statement} {name(moved)}"), spark.sql(f"{statement} {name(moved)}").toArrow()
        assert ours.column_names == theirs.column_names
        if "location" in ours.column_names:
            assert ours["location"].to_pylist() == [moved.url]
            assert set(ours["tableFeatures"][0].as_py()) == set(theirs["tableFeatures"][0].as_py())
            theirs = theirs.drop(["location", "tableFeatures"])
        assert_same(ours.select(theirs.column_names), theirs, statement)
    [_, _, inserted, _] = dredge.sql("DESCRIBE HISTORY t").rows
    assert len(dredge.sql(f"RESTORE t TO TIMESTAMP AS OF '{inserted['timestamp']}'; SELECT k FROM t").rows) == 1 + 2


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
    twin, partitions = copy_of(table), "hr TIMESTAMP, p STRING"
    dredge.sql(f"CONVERT TO DELTA parquet.`{table.url}` PARTITIONED BY ({partitions})")
    # Delta's SQL parser takes TIMESTAMP for a keyword here.
    spark._jvm.io.delta.tables.DeltaTable.convertToDelta(spark._jsparkSession, f"parquet.`{twin.url}`", partitions)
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


def test_convert_takes_the_types_that_spark_does(spark, dredge, table):
    columns = {
        "u8": pa.array([0, 255], pa.uint8()),
        "u32": pa.array([1, 2**32 - 1], pa.uint32()),
        "u64": pa.array([1, 2**64 - 1], pa.uint64()),
        "money": [Decimal("-1.25"), Decimal("3.50")],
        "day": [date(1970, 1, 1), None],
        "old": pa.array([datetime(1999, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=UTC)]),
        "word": pa.array(["é" * 40, "a"], pa.large_string()).dictionary_encode(),
        "bytes": pa.array([b"\xff\x00", b"ab"], pa.binary(2)),
        "tags": pa.array([[("a", [1, None])], None], pa.map_(pa.string(), pa.list_(pa.int16()))),
    }
    table.path.mkdir()
    pq.write_table(pa.table(columns), table.path / "a.parquet", use_deprecated_int96_timestamps=True, row_group_size=1)
    pq.write_table(pa.table({"wall": [datetime(2030, 1, 2, 3, 4, 5, 678901)]}), table.path / "b.parquet")
    twin = copy_of(table)
    dredge.sql("CONVERT TO DELTA t")
    spark.sql(f"CONVERT TO DELTA parquet.`{twin.url}`")
    # The order of the columns follows the order in which each engine meets the files.
    described = [dredge.query("DESCRIBE t"), spark.sql(f"DESCRIBE {name(twin)}").toArrow()]
    ours, theirs = (each.sort_by("col_name").to_pylist() for each in described)
    assert ours == theirs
    assert protocol(table) == protocol(twin)
    assert_agree(spark, dredge, table, spark.sql(f"SELECT * FROM {name(twin)}").toArrow())
    # Each would find nothing if the statistics were too tight.
    for condition in [
        "u8 > 200 AND u32 > 4000000000 AND u64 > 9223372036854775807 AND money > 3.49 AND old > '2029-01-01'",
        f"word >= '{'é' * 40}' AND money < -1.24",
        "wall >= TIMESTAMP_NTZ '2030-01-02 03:04:05.678901' AND day IS NULL",
    ]:
        query = f"SELECT count(*) AS n FROM {name(table)} WHERE {condition}"
        assert (spark.sql(query).first().n, dredge.sql(query).row["n"]) == (1, 1), condition


def test_a_whole_life_on_s3_through_a_coordinator(direct, s3, s3_table, prefix, table):
    for part in ["a b", "50%25"]:
        (table.path / f"p={part}").mkdir(parents=True)
        pq.write_table(pa.table({"k": [1, 2]}), table.path / f"p={part}" / f"{HARD}.parquet")
    s3_table.upload(table)
    # Hadoop marks a folder with an empty object.
    for marker in ["p=a b/", "p=gone/", f"stray {HARD}"]:
        s3.client.put_object(Bucket=BUCKET, Key=s3_table.prefix + marker, Body=b"")
    url = cluster.coordinator(direct).address
    cluster.worker(direct, url, slots=2)

    def sql(script, **options):
        return direct.sql(script, "--coordinator", url, **options)

    sql(f"""
        CONVERT TO DELTA parquet.`{s3_table.url}` PARTITIONED BY (p STRING);
        ALTER TABLE t SET TBLPROPERTIES ('delta.compatibility.symlinkFormatManifest.enabled' = true);
        ALTER TABLE t ADD CONSTRAINT small CHECK (k < 10);
        DELETE FROM t WHERE p = '50%'; RESTORE t TO VERSION AS OF 2; UPDATE t SET k = k + 2 WHERE p = 'a b';
        CREATE TABLE near SHALLOW CLONE t; CREATE TABLE far DEEP CLONE t VERSION AS OF 0""")
    first, last = [(1, "a b"), (2, "a b"), (1, "50%"), (2, "50%")], [(3, "a b"), (4, "a b"), (1, "50%"), (2, "50%")]
    assert s3_table.read("_symlink_format_manifest/p=50%25/manifest").decode() == f"{s3_table.url}/p=50%25/{HARD}.parquet\n"
    assert [row["tableName"] for row in sql("SHOW TABLES").rows] == ["far", "near", "t"]

    before, vacuum = s3_table.files(), f"{UNCHECKED}; VACUUM t RETAIN 0 HOURS"
    doomed = [f"p=a b/{HARD}.parquet", f"stray {HARD}"]
    assert [row["path"] for row in sql(f"{vacuum} DRY RUN").rows] == [f"{s3_table.url}/{file}" for file in doomed]
    assert [sql(vacuum).row["files_removed"] for _ in range(2)] == [2, 0]
    assert sorted(set(before) - set(s3_table.files())) == doomed
    for statement in ["SELECT * FROM t VERSION AS OF 0", "RESTORE t TO VERSION AS OF 0"]:
        assert "vacuumed" in sql(statement, code=2).stderr
    assert_same(s3_table.rows(), last)
    assert_same(direct.query("SELECT * FROM near"), last)

    sql("DROP TABLE near; DROP TABLE t")
    assert [file for file in s3_table.files() if not file.endswith("/")] == []
    assert_same(S3Table(s3, f"{prefix}/far").rows(), first)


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
