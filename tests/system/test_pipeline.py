"""`dredge backfill` on S3, killed and resumed, and beside Delta Spark."""

from pathlib import Path

import pytest

from harness.binary import wait_until
from harness.proxy import DATA_FILE
from harness.rows import assert_same
from harness.servers import BUCKET
from harness.spark import name
from harness.table import LocalTable, S3Table

SILVER = "SELECT id, day, amount * 2 AS twice FROM bronze"
BELOW_BRONZE = f"""
  silver:
    sql: {SILVER}
    partition_by: [day]
    expect: [{{name: positive, check: twice > 0, on_fail: quarantine}}]
  gold:
    sql: SELECT day, sum(twice) AS total FROM silver GROUP BY day
    zorder_by: [day]
"""


def write_pipeline(dredge, tables):
    (dredge.home / "p.yaml").write_text(f"tables:{tables}")


def commits(dredge, *flags):
    """The refresh of each table whose rows were written."""
    rows = dredge.run("backfill", "p.yaml", *flags).rows
    return {row["name"]: row["refresh"] for row in rows if row["version"] is not None and row["refresh"] != "layout"}


def test_files_that_land_on_s3_reach_gold(direct, s3, prefix):
    def land(file, text):
        s3.client.put_object(Bucket=BUCKET, Key=f"{prefix}/landing/{file}", Body=text.encode())

    def rows(table, columns="*"):
        return S3Table(s3, f"{prefix}/{table}").rows(columns)

    bronze = f"""
  bronze:
    from: {{path: "{direct.warehouse}/landing", format: csv, on_malformed: quarantine}}
  latest:
    apply_changes: {{from: bronze, keys: [day], sequence_by: id, delete_when: amount < 0}}"""
    write_pipeline(direct, bronze + BELOW_BRONZE)
    land("b c%.csv", "id,day,amount\n2,1,10\n3,2,20\n5,3,-1\n")
    commits(direct)
    land("a.csv", "id;day;amount\n4;3;5\n6;1;7\nx;1;1\n")
    late = {"bronze": "append", "bronze_quarantine": "append", "latest": "merge", "silver": "append", "gold": "groups"}
    assert commits(direct) == late
    assert_same(rows("gold"), [(1, 34), (2, 40), (3, 10)])
    assert_same(rows("latest"), [(6, 1, 7), (3, 2, 20)])
    assert_same(rows("bronze_quarantine", "_record"), [("x;1;1",)])
    direct.sql("DELETE FROM bronze WHERE id IN (2, 5)")
    assert commits(direct) == {"latest": "full", "silver": "partitions", "silver_quarantine": "groups", "gold": "groups"}
    assert_same(rows("gold"), [(1, 14), (2, 40), (3, 10)])
    assert_same(rows("silver_quarantine", "id"), [])
    assert commits(direct) == {}


@pytest.mark.parametrize("flags", [["--full-refresh"], ["--where", "id >= 0"]])
def test_reprocessing_resumes_while_readers_keep_the_old_rows(direct, proxied, proxy, s3_table, flags):
    direct.sql(";".join(["CREATE TABLE raw (id BIGINT)", *(f"INSERT INTO raw VALUES ({key})" for key in range(12))]))
    write_pipeline(direct, "\n  t: {sql: 'SELECT id, 1 AS v FROM raw'}")
    commits(direct)
    write_pipeline(direct, "\n  t: {sql: 'SELECT id, 2 AS v FROM raw'}")
    arguments = ["backfill", "p.yaml", *flags, "--job-id", "again", "--set", "dredge.taskSize=400"]
    hold = proxy.hold("PUT", DATA_FILE, lambda number: number >= 4)
    process = proxied.start(*arguments)
    hold.wait(process)
    wait_until(lambda: s3_table.has_finished_task("again"), process)
    process.kill()
    process.wait()
    proxy.mend()
    assert_same(s3_table.rows(), [(key, 1) for key in range(12)])
    direct.sql("INSERT INTO raw VALUES (12)")
    result = direct.run(*arguments).row
    assert 0 < result["tasks_reused"] < result["tasks"] and result["version"] == 1
    assert_same(s3_table.rows(), [(key, 2) for key in range(12)])
    assert commits(direct) == {"t": "append"}


@pytest.mark.parametrize("feature", ["enableDeletionVectors", "enableChangeDataFeed"])
def test_what_spark_does_upstream_reaches_gold_and_spark_reads_it(dredge, spark, feature):
    bronze, silver, gold = (name(LocalTable(Path(dredge.warehouse, table))) for table in ["bronze", "silver", "gold"])
    rows = "SELECT id, id % 4 AS day, id - 2 AS amount FROM range({})"
    spark.sql(f"CREATE TABLE {bronze} TBLPROPERTIES (delta.{feature} = true) AS {rows.format('0, 40')}")
    write_pipeline(dredge, BELOW_BRONZE)
    commits(dredge)
    for statement, refresh in [
        (f"INSERT INTO {bronze} {rows.format('40, 50')}", "append"),
        (f"UPDATE {bronze} SET day = 2, amount = 100 WHERE id = 1", "partitions"),
        (f"OPTIMIZE {bronze}", None),
        (f"DELETE FROM {bronze} WHERE id = 7", "partitions"),
    ]:
        spark.sql(statement)
        assert commits(dredge).get("silver") == refresh, statement
        assert dredge.sql("SELECT * FROM silver ORDER BY id").rows == dredge.sql(f"{SILVER} WHERE amount > 0 ORDER BY id").rows
    recomputed = spark.sql(f"SELECT day, sum(amount * 2) FROM {bronze} WHERE amount > 0 GROUP BY day ORDER BY day").collect()
    assert spark.sql(f"SELECT * FROM {gold} ORDER BY day").collect() == recomputed
    spark.sql(f"OPTIMIZE {silver}")
    assert commits(dredge) == {}
