"""Tables with Delta's optional features: dredge writes, Spark checks and writes on, and dredge goes on after it."""

import pytest
from py4j.protocol import Py4JJavaError

from harness.rows import assert_same
from harness.spark import name

VECTORS = {"enableDeletionVectors": "true"}
FEED = {"enableChangeDataFeed": "true"}
ROW_IDS = {"enableRowTracking": "true"}
BY_PART = "PARTITIONED BY (p)"

# The layout, and the properties after "delta.". Features that share no code share a table, to spare Spark's time.
TABLES = {
    "feed, mapping by name, commit timestamps": (BY_PART, FEED | {"columnMapping.mode": "name", "enableInCommitTimestamps": "true"}),
    "row ids, mapping by id": (BY_PART, ROW_IDS | {"columnMapping.mode": "id"}),
    "vectors, feed, row ids, v2 checkpoints": (BY_PART, VECTORS | FEED | ROW_IDS | {"checkpointPolicy": "v2"}),
    "vectors, clustering": ("CLUSTER BY (id, s.n)", VECTORS),
}


def source(first, end, n=0):
    return f"SELECT id, CAST(id % 2 AS INT) AS p, named_struct('n', {n}) AS s FROM range({first}, {end})"


def upsert(first, end, n):
    return (
        f"MERGE INTO {{t}} t USING ({source(first, end, n)}) u ON t.id = u.id WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    )


def keys(first, end, n):
    return dict.fromkeys(range(first, end), n)


# A statement, and the value of s.n that it leaves for each id that it changes; None if it deletes the row.
OUR_STEPS = [
    (f"INSERT INTO {{t}} {source(0, 20)}", keys(0, 20, 0)),
    (f"INSERT INTO {{t}} {source(20, 40)}", keys(20, 40, 0)),
    ("DELETE FROM {t} WHERE id IN (3, 4)", keys(3, 5, None)),
    ("UPDATE {t} SET s.n = 1 WHERE id BETWEEN 5 AND 7", keys(5, 8, 1)),
    (upsert(38, 44, 2), keys(38, 44, 2)),
    ("OPTIMIZE {t}", {}),
    ("DELETE FROM {t} WHERE id = 10", {10: None}),
    (f"INSERT INTO {{t}} REPLACE WHERE id >= 42 {source(50, 52, 3)}", keys(42, 44, None) | keys(50, 52, 3)),
]
SPARK_STEP = ("UPDATE {t} SET s.n = 4 WHERE id IN (11, 12)", keys(11, 13, 4))
LATER_STEPS = [(upsert(12, 15, 5), keys(12, 15, 5)), ("OPTIMIZE {t}", {})]
STEPS = [*OUR_STEPS, SPARK_STEP, *LATER_STEPS]


def replay(steps):
    """The rows and the change feed that the steps must leave."""
    rows, feed = {}, []
    for version, (_, changes) in enumerate(steps, start=1):
        for key, new in changes.items():
            old = rows.pop(key, None)
            images = (
                {"insert": new} if old is None else {"delete": old} if new is None else {"update_preimage": old, "update_postimage": new}
            )
            feed += [(key, key % 2, n, kind, version) for kind, n in images.items()]
            rows |= {} if new is None else {key: new}
    return [(key, key % 2, n) for key, n in rows.items()], feed


def check_row_ids(spark, table):
    def tracked(version):
        query = f"SELECT id, _metadata.row_id, _metadata.row_commit_version FROM {name(table)} VERSION AS OF {version}"
        return {row[0]: row[1:] for row in spark.sql(query).collect()}

    first, last = tracked(2), tracked(len(STEPS))
    assert len({row_id for row_id, _ in last.values()}) == len(last)
    changed_at = {key: version for version, (_, changes) in enumerate(STEPS, start=1) for key in changes}
    assert {key: version for key, (_, version) in last.items()} == {key: changed_at[key] for key in last}
    survivors = first.keys() & last.keys()
    assert {key: last[key][0] for key in survivors} == {key: first[key][0] for key in survivors}


@pytest.mark.parametrize(("layout", "properties"), TABLES.values(), ids=TABLES)
def test_spark_shares_a_table(dredge, spark, table, layout, properties):
    listed = ", ".join(f"'delta.{key}' = '{value}'" for key, value in (properties | {"checkpointInterval": 7}).items())
    dredge.sql(f"CREATE TABLE t (id BIGINT, p INT, s STRUCT<n: INT>) {layout} TBLPROPERTIES ({listed})")
    dredge.sql(";".join(statement.format(t="t") for statement, _ in OUR_STEPS))
    assert any(f"{7:020}.checkpoint" in file for file in table.files())
    assert_same(table.rows("id, p, s.n"), replay(OUR_STEPS)[0], "by delta-rs")
    spark.sql(SPARK_STEP[0].format(t=name(table)))
    dredge.sql(";".join(statement.format(t="t") for statement, _ in LATER_STEPS))

    (rows, feed), query = replay(STEPS), f"SELECT id, p, s.n FROM {name(table)}"
    assert_same(spark.sql(query).toArrow(), rows, "by Spark")
    assert_same(dredge.query(query), rows, "by dredge")
    if VECTORS.items() <= properties.items():
        assert all(add["deletionVector"]["cardinality"] > 0 for add in table.actions(3, "add"))
    if FEED.items() <= properties.items():
        changes = f"SELECT id, p, s.n, _change_type, _commit_version FROM table_changes('{name(table)}', 0)"
        assert_same(spark.sql(changes).toArrow(), feed, "the feed")
    if ROW_IDS.items() <= properties.items():
        check_row_ids(spark, table)
    if "enableInCommitTimestamps" in properties:
        stamps = [table.info(version)["inCommitTimestamp"] for version in table.versions()]
        assert stamps == sorted(set(stamps))
        history = spark.sql(f"DESCRIBE HISTORY {name(table)}").selectExpr("version", "unix_millis(timestamp)")
        assert_same(history.toArrow(), enumerate(stamps))
    if "CLUSTER" in layout:
        assert spark.sql(f"DESCRIBE DETAIL {name(table)}").first().clusteringColumns == ["id", "s.n"]


def test_both_engines_enforce_rules_that_dredge_declared(dredge, spark, table):
    columns = "n INT NOT NULL, twice INT GENERATED ALWAYS AS (n * 2)"
    dredge.sql(f"CREATE TABLE t ({columns}) TBLPROPERTIES ('delta.constraints.positive' = 'n > 0'); INSERT INTO t (n) VALUES (1), (2)")
    for values, rule in [("(-1, -2)", "positive"), ("(5, 11)", "twice")]:
        with pytest.raises(Py4JJavaError, match=rule):
            spark.sql(f"INSERT INTO {name(table)} VALUES {values}")
        assert rule in dredge.sql(f"INSERT INTO t VALUES {values}", code=4).stderr
    spark.sql(f"INSERT INTO {name(table)} (n) VALUES (3)")
    dredge.sql("UPDATE t SET n = n + 10 WHERE n > 1")
    assert_same(spark.sql(f"SELECT * FROM {name(table)}").toArrow(), [(1, 2), (12, 24), (13, 26)])


def test_dredge_follows_sparks_changes_to_the_table(dredge, spark, table):
    properties = "'delta.columnMapping.mode' = 'name', 'delta.enableTypeWidening' = 'true'"
    dredge.sql(f"CREATE TABLE t TBLPROPERTIES ({properties}) AS SELECT 1 AS n, 'a' AS old")
    for change in [
        "ALTER COLUMN n TYPE BIGINT",
        "RENAME COLUMN old TO renamed",
        "ADD COLUMN added INT",
        "ADD CONSTRAINT positive CHECK (n > 0)",
    ]:
        spark.sql(f"ALTER TABLE {name(table)} {change}")
    assert "positive" in dredge.sql("UPDATE t SET n = 0", code=4).stderr
    dredge.sql("INSERT INTO t VALUES (5000000000, 'b', 2); OPTIMIZE t")
    assert_same(spark.sql(f"SELECT n, renamed, added FROM {name(table)}").toArrow(), [(1, "a", None), (5_000_000_000, "b", 2)])


def test_spark_honours_dredges_transaction_version(dredge, spark, table):
    settings = "SET spark.databricks.delta.write.txnAppId = app; SET spark.databricks.delta.write.txnVersion = "
    dredge.sql(f"CREATE TABLE t (id BIGINT); {settings} 1; INSERT INTO t VALUES (1)")
    for version in [1, 2]:
        writer = spark.range(10 * version, 10 * version + 1).write.format("delta").mode("append")
        writer.options(txnAppId="app", txnVersion=version).save(table.url)
    dredge.sql(f"{settings} 2; INSERT INTO t VALUES (2)")
    assert_same(table.rows(), [(1,), (20,)])


def test_lengths_within_nested_columns(dredge, spark, table):
    spark.sql(f"CREATE TABLE {name(table)} (s STRUCT<free: STRING, code: CHAR(3)>, m MAP<STRING, ARRAY<VARCHAR(2)>>) USING delta")
    insert = "INSERT INTO t VALUES (named_struct('free', 'long enough', 'code', '{}'), map('key', array('{}', NULL))), (NULL, NULL)"
    dredge.sql(insert.format("é", "ab  "))
    assert "too long for char(3)" in dredge.sql(insert.format("abcd", ""), code=4).stderr
    assert "too long for varchar(2)" in dredge.sql(insert.format("", "abc"), code=4).stderr
    query = f"SELECT s.code, m['key'] AS items FROM {name(table)}"
    for rows in (spark.sql(query).toArrow(), dredge.query(query)):
        assert_same(rows, [("é  ", ("ab", None)), (None, None)])


def test_variants_pass_between_the_engines(dredge, spark, table):
    spark.sql(f"""CREATE TABLE {name(table)} USING delta AS SELECT id, parse_json('{{"n":' || id || '}}') AS v FROM range(1, 4, 1, 1)""")
    dredge.sql("""
        INSERT INTO t VALUES (4, parse_json('[true]')), (5, NULL); DELETE FROM t WHERE id = 1;
        MERGE WITH SCHEMA EVOLUTION INTO t USING (SELECT 2 AS id, parse_json('7') AS w) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *;
        OPTIMIZE t ZORDER BY (id)""")
    expected = [(2, '{"n":2}', "7"), (3, '{"n":3}', None), (4, "[true]", None), (5, None, None)]
    assert_same(spark.sql(f"SELECT id, to_json(v) AS v, to_json(w) AS w FROM {name(table)}").toArrow(), expected)
