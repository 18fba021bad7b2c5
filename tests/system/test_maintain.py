"""`dredge maintain` and `dredge inspect`."""

import json
import os
import time
from pathlib import Path

import pytest
from deltalake import DeltaTable

from harness.binary import finish
from harness.cluster import coordinator, worker

DAY = 86_400


def fragmented(name, files=3, rows=10, options=""):
    """Each file spans the whole range of x and y."""
    select = "SELECT id, id * id * 7919 % 10007 AS x, id * id * 104729 % 10009 AS y FROM range"
    inserts = "".join(f"INSERT INTO {name} {select}({rows * file}, {rows * file + rows});" for file in range(1, files))
    return f"CREATE TABLE {name} {options} AS {select}({rows}); {inserts}"


def maintain(dredge, *flags, code=0):
    return dredge.run("maintain", dredge.warehouse, *flags, code=code)


def jobs(dredge, *flags, code=0):
    rows = maintain(dredge, *flags, code=code).rows
    return [(row["table"].removeprefix(dredge.warehouse + "/"), row["operation"]) for row in rows]


def age(table, days):
    """Moves the table's whole past back."""
    for commit in (table / "_delta_log").glob("*.json"):
        actions = [json.loads(line) for line in commit.read_text().splitlines()]
        for fields in (fields for action in actions for fields in action.values()):
            for name in {"deletionTimestamp", "createdTime", "timestamp"} & fields.keys():
                fields[name] -= days * DAY * 1000
        commit.write_text("".join(json.dumps(action) + "\n" for action in actions))
    for file in table.rglob("*"):
        os.utime(file, (time.time() - days * DAY,) * 2)


@pytest.mark.parametrize("store", ["dredge", "direct"])
def test_the_neediest_table_goes_first_and_a_second_pass_has_nothing_to_do(request, store):
    dredge = request.getfixturevalue(store)
    dredge.sql(fragmented("a.few", 2) + fragmented("b.many", 5) + fragmented("well", 1) + fragmented("well.nested", 3))
    report = maintain(dredge, "--dry-run").rows
    assert [(row["table"], row["files"]) for row in report] == [("b/many", 5), ("well/nested", 3), ("a/few", 2), ("well", 1)]
    assert (report[0]["needs"], report[-1]["needs"]) == ("compact: 5 files into about 1", "nothing")
    assert jobs(dredge) == [("b/many", "OPTIMIZE"), ("well/nested", "OPTIMIZE"), ("a/few", "OPTIMIZE")]
    dredge.run("verify", "b.many", "b.many@v4")
    assert jobs(dredge) == []


def test_patterns_and_properties_choose_the_tables(dredge):
    properties = {"off": "'dredge.maintain.enabled' = 'false'", "shy": "'dredge.maintain.skip' = 'compact'"}
    properties["lax"] = "'dredge.maintain.minSmallFiles' = '4'"
    dredge.sql("".join(fragmented(f"db.{name}", options=f"TBLPROPERTIES ({text})") for name, text in properties.items()))
    dredge.sql(fragmented("db.wanted") + fragmented("db.tmp_1") + fragmented("other"))
    assert jobs(dredge, "--include", "db", "--exclude", "*/tmp_*") == [("db/wanted", "OPTIMIZE")]
    assert "no Delta table" in maintain(dredge, "--include", "none", code=2).stderr


def test_broken_tables_are_listed_and_stop_no_other(dredge):
    dredge.sql(fragmented("bad") + fragmented("good") + fragmented("lost"))
    dredge.sql(fragmented("typo", options="TBLPROPERTIES ('dredge.maintain.enable' = 'false')"))
    Path(dredge.warehouse, "bad/_delta_log", f"{1:020}.json").write_text("{")
    next(Path(dredge.warehouse, "lost").glob("*.parquet")).unlink()
    ended = maintain(dredge, code=1)
    assert [Path(row["table"]).name for row in ended.rows] == ["good"]
    assert [Path(line.split(":")[0].strip()).name for line in ended.stderr.splitlines()[-3:]] == ["bad", "lost", "typo"]


def test_a_budget_is_spent_on_the_groups_that_fit(dredge, table):
    rows = "SELECT id, id % 4 AS p FROM range(40)"
    dredge.sql(f"CREATE TABLE t PARTITIONED BY (p) AS {rows}; INSERT INTO t {rows}")
    size = sum(file.stat().st_size for file in Path(table.url).glob("p=*/*.parquet"))
    assert jobs(dredge, "--budget", "0s") == jobs(dredge, "--budget", "1") == []
    ended = maintain(dredge, "--budget", size * 6 // 10)
    assert ended.row["files_removed"] == 4 and "the budget leaves" in ended.stderr
    assert maintain(dredge, "--budget", "1h").row["files_removed"] == 4
    assert "30min" in maintain(dredge, "--budget", "30m", code=2).stderr


@pytest.mark.parametrize(("layout", "by"), [("CLUSTER BY (x, y)", ""), ("", ", 'dredge.maintain.zorderBy' = 'x, y'")])
def test_overlapping_files_are_clustered_once(dredge, layout, by):
    dredge.sql(fragmented("t", 9, 3000, f"{layout} TBLPROPERTIES ('delta.targetFileSize' = '8kb'{by})"))
    before = maintain(dredge, "--dry-run").row
    assert before["overlap"] == 1 and before["needs"].startswith("recluster")
    assert jobs(dredge) == [("t", "OPTIMIZE")]
    after = maintain(dredge, "--dry-run").row
    assert after["overlap"] < 0.5 and after["needs"] == "nothing"


def test_deleted_rows_are_purged_and_later_vacuumed(dredge, table):
    dredge.sql(fragmented("t", 1, 100, "TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')") + "DELETE FROM t WHERE id < 2")
    age(Path(table.url), 10)
    assert jobs(dredge) == [("t", "VACUUM")]
    assert dredge.sql("SELECT count(*) AS n FROM t").row["n"] == 98
    dredge.sql("DELETE FROM t WHERE id < 20")
    assert jobs(dredge) == [("t", "REORG")]
    assert jobs(dredge) == []
    age(Path(table.url), 10)
    assert "vacuum: frees" in maintain(dredge, "--dry-run").row["needs"]
    assert jobs(dredge) == [("t", "VACUUM")]
    assert len([file for file in Path(table.url).iterdir() if file.is_file()]) == 1
    assert "vacuum" not in maintain(dredge, "--dry-run").row["needs"]
    assert dredge.sql("SELECT count(*) AS n FROM t").row["n"] == 80


def test_a_long_log_gets_a_checkpoint_and_is_later_cleaned(dredge, table):
    log = Path(table.url, "_delta_log")
    dredge.sql(fragmented("t", 12, options="TBLPROPERTIES ('dredge.maintain.skip' = 'compact,vacuum')"))
    for file in log.glob("*checkpoint*"):
        file.unlink()
    assert jobs(dredge) == [("t", "CHECKPOINT")]
    dredge.sql("INSERT INTO t VALUES (0, 0, 0)")
    age(Path(table.url), 40)
    assert jobs(dredge) == [("t", "CLEANUP")]
    assert not (log / f"{10:020}.json").exists()
    assert DeltaTable(table.url).to_pyarrow_dataset().count_rows() == 121
    assert jobs(dredge) == []


def test_it_runs_beside_a_live_writer(dredge):
    dredge.sql(fragmented("t"))
    writer = dredge.start("sql", "INSERT INTO t VALUES (-1, 0, 0); UPDATE t SET x = x + 1 WHERE id = 0;" * 12)
    maintain(dredge)
    while writer.poll() is None:
        maintain(dredge)
    finish(writer)
    assert dredge.sql("SELECT count(*) AS n, sum(CASE WHEN id = 0 THEN x END) AS x FROM t").row == {"n": 42, "x": 12}


def test_inspect_draws_the_table_and_names_the_job(dredge):
    rows = "SELECT id, CASE WHEN id < 90 THEN '<b>' ELSE 'rest' END AS p FROM range(100)"
    dredge.sql(f"CREATE TABLE t PARTITIONED BY (p) AS {rows}; INSERT INTO t {rows}")
    found = dredge.run("inspect", "t", "--by", "id").row
    assert [(partition["files"]) for partition in found["partitions"]] == [2, 2]
    assert (found["spans"][0]["depth"], sum(found["file_sizes"].values())) == (2, 4)
    text = dredge.run("inspect", "t", "--format", "table").stdout
    assert "compact: 4 files into about 2" in text and "p=<b> █" in text
    dredge.run("inspect", "t", "--html", "t.html")
    html = (dredge.home / "t.html").read_text()
    assert "p=&lt;b&gt;" in html and "<b>" not in html


def test_maintain_and_verify_run_on_a_cluster(dredge):
    dredge.sql(fragmented("a") + fragmented("b", 2))
    url = coordinator(dredge).address
    helper = worker(dredge, url, "--log-level", "debug")
    assert maintain(dredge, "--dry-run", "--coordinator", url).rows[0]["files"] == 3
    assert jobs(dredge, "--coordinator", url) == [("a", "OPTIMIZE"), ("b", "OPTIMIZE")]
    helper.logs("attempt started", 2)
    dredge.run("verify", "a", "a@v2", "--coordinator", url)
    assert len(dredge.run("verify", "a", "b", "--key", "id", "--coordinator", url, code=7).rows) == 10
