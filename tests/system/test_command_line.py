"""The commands, their flags and what they print."""

import csv
import errno
import fcntl
import json
import os
import pty
import re
import struct
import termios

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.binary import finish
from harness.rows import assert_same
from harness.table import LocalTable

JOB_COLUMNS = {
    *("operation", "table", "job_id", "version", "num_affected_rows", "num_inserted_rows", "num_updated_rows", "num_deleted_rows"),
    *("files_added", "files_removed", "files_skipped", "bytes_read", "bytes_written", "bytes_copied", "tasks", "tasks_reused", "seconds"),
}
TWO_FILES = "CREATE TABLE t AS SELECT id, 'old' AS v FROM range(3); INSERT INTO t SELECT id, 'old' FROM range(3, 6)"
AWKWARD = "SELECT 1 AS n, 'a,\"b\"' AS text, CAST(NULL AS INT) AS nothing"


def test_a_job_prints_one_row_with_the_promised_columns(dredge):
    dredge.sql(TWO_FILES)
    (row,) = dredge.sql("UPDATE t SET v = 'new' WHERE id = 4").rows
    assert row.keys() >= JOB_COLUMNS
    counts = {"version": 2, "num_affected_rows": 1, "num_updated_rows": 1, "files_added": 1, "files_removed": 1, "files_skipped": 1}
    assert row.items() >= counts.items()
    (row,) = csv.DictReader(dredge.sql("DELETE FROM t WHERE id = 99", "--format", "csv").stdout.splitlines())
    assert row.keys() >= JOB_COLUMNS
    assert (row["operation"], row["version"]) == ("DELETE", "")


def test_formats(dredge):
    assert dredge.sql(AWKWARD).rows == [{"n": 1, "text": 'a,"b"', "nothing": None}]
    assert dredge.sql(AWKWARD, "--format", "csv").stdout == 'n,text,nothing\n1,"a,""b""",\n'
    assert re.search(r'n\W+text\W+nothing\W+1\W+a,"b"', dredge.using(DREDGE_FORMAT=None).sql(AWKWARD).stdout)


def test_output_takes_the_last_statement(dredge):
    for extension in ["parquet", "csv", "json"]:
        dredge.sql(f"SELECT 0 AS earlier; {AWKWARD}", "--output", f"rows.{extension}")
    row = {"n": 1, "text": 'a,"b"', "nothing": None}
    assert pq.read_table(dredge.home / "rows.parquet").to_pylist() == [row]
    assert json.loads((dredge.home / "rows.json").read_text()) == row
    assert (dredge.home / "rows.csv").read_text() == 'n,text,nothing\n1,"a,""b""",\n'


def test_output_takes_every_job_of_maintain(dredge):
    dredge.sql(";".join(f"CREATE TABLE {name} AS SELECT 1 AS n" + f"; INSERT INTO {name} VALUES (2)" * 2 for name in "ab"))
    for expected in [["a", "b"], []]:
        assert dredge.run("maintain", dredge.warehouse, "--output", "jobs.parquet").stdout == ""
        jobs = pq.read_table(dredge.home / "jobs.parquet")
        assert set(jobs.column_names) >= JOB_COLUMNS
        assert sorted(job["table"][-1] for job in jobs.to_pylist() if job["operation"] == "OPTIMIZE") == expected


def test_a_job_with_other_columns_gets_its_own_csv_header(dredge):
    lines = list(csv.reader(dredge.sql(f"{TWO_FILES}; RESTORE t TO VERSION AS OF 0", "--format", "csv").stdout.splitlines()))
    assert [line[0] == "operation" for line in lines] == [True, False, False, True, False]
    assert len(lines[0]) == len(lines[2]) < len(lines[3]) == len(lines[4])


def test_a_person_sees_what_a_vacuum_freed(dredge, table):
    dredge.sql("CREATE TABLE t AS SELECT 1 AS n; DELETE FROM t")
    (add,) = table.actions(0, "add")
    unchecked = "spark.databricks.delta.retentionDurationCheck.enabled=false"
    shown = dredge.sql("VACUUM t RETAIN 0 HOURS", "--set", unchecked, "--format", "table").stdout
    assert "freed" in shown and f"| {add['size']} B " in shown


def test_sql_comes_from_a_file_or_standard_input(dredge):
    script = "-- a comment; with a semicolon\nSELECT ';' AS a;\nSELECT 2 AS a;\n"
    (dredge.home / "script.sql").write_text(script)
    assert dredge.run("sql", "-f", "script.sql").rows == dredge.run("sql", stdin=script).rows == [{"a": ";"}, {"a": 2}]


def test_a_table_goes_by_name_path_or_url(dredge, table):
    dredge.sql(TWO_FILES)
    elsewhere = dredge.using(dredge.home)
    for name in ["orders", f"delta.`{table.path}`", f"delta.`{table.path.as_uri()}`"]:
        assert elsewhere.sql(f"SELECT count(*) AS n FROM {name}", "--table", f"orders={table.path}").row == {"n": 6}
    elsewhere.sql("CREATE TABLE db.u AS SELECT 1 AS n")
    assert_same(LocalTable(dredge.home / "db" / "u").rows(), [(1,)])


@pytest.mark.parametrize(
    "statement",
    [
        "OPTIMIZE t",
        "OPTIMIZE t ZORDER BY (id)",
        "DELETE FROM t WHERE id = 1",
        "UPDATE t SET v = 'new'",
        "MERGE INTO t USING (SELECT 1 AS id, 'new' AS v) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *",
        "INSERT OVERWRITE t SELECT * FROM t",
        "CREATE TABLE u AS SELECT * FROM t",
    ],
)
def test_a_dry_run_writes_nothing(dredge, statement):
    dredge.sql(TWO_FILES)
    warehouse = LocalTable(dredge.warehouse)
    before = sorted(warehouse.path.rglob("*"))
    plan = dredge.sql(statement, "--dry-run", "--job-id", "trial").row
    assert sorted(warehouse.path.rglob("*")) == before
    assert plan["dry_run"] and plan["version"] is None and plan["bytes_read"] > 0
    done = dredge.sql(statement, "--job-id", "trial").row
    for count in ["files_read", "files_skipped", "files_removed", "tasks"]:
        assert plan[count] == done[count], count


def test_optimize_obeys_its_flags_and_then_has_nothing_to_do(dredge, table):
    rows = "SELECT id % 2 AS p, id % 100 AS x, id DIV 100 AS y, md5(CAST(id AS STRING)) AS text FROM range(20000)"
    dredge.sql(f"CREATE TABLE t PARTITIONED BY (p) AS {rows}; INSERT INTO t {rows}")
    command = ["optimize", table.path, "--zorder-by", "x,y", "--where", "p = 1", "--target-size", "64kb"]
    assert dredge.run(*command).row["files_removed"] == 2
    added = table.actions(2, "add")
    assert len(added) > 3 and all(add["partitionValues"] == {"p": "1"} and not add["dataChange"] for add in added)
    assert dredge.run(*command).row["version"] is None
    assert_same(table.rows(), table.rows(version=1))


def test_merge_upserts(dredge, table):
    dredge.sql(TWO_FILES)
    pq.write_table(pa.table({"id": [5, 6], "v": ["new", "new"]}), dredge.home / "news.parquet")
    row = dredge.run("merge", "t", "--source", "news.parquet", "--on", "id").row
    assert (row["num_updated_rows"], row["num_inserted_rows"]) == (1, 1)
    assert_same(table.rows(), [(key, "new" if key >= 5 else "old") for key in range(7)])


@pytest.mark.parametrize("extension", ["csv", "json"])
def test_merge_applies_a_change_log(dredge, table, extension):
    dredge.sql(TWO_FILES)
    changes = [(0, "last", 2, "U"), (0, "first", 1, "U"), (1, "x", 1, "U"), (1, "x", 2, "D"), (2, "x", 1, "D"), (2, "back", 2, "U")]
    changes += [(7, "x", 1, "I"), (7, "x", 2, "D"), (8, "born", 1, "I")]
    records = [dict(zip(["id", "v", "at", "op"], change, strict=True)) for change in changes]
    lines = map(json.dumps, records) if extension == "json" else ["id,v,at,op", *(",".join(map(str, change)) for change in changes)]
    (dredge.home / f"log.{extension}").write_text("\n".join(lines))
    dredge.run("merge", "t", "--source", f"log.{extension}", "--on", "id", "--sequence-by", "at", "--delete-when", "op = 'D'")
    assert_same(table.rows(), [(0, "last"), (2, "back"), (3, "old"), (4, "old"), (5, "old"), (8, "born")])


def test_the_demo_runs_the_three_jobs(dredge):
    shown = dredge.using(DREDGE_FORMAT=None).run("demo", "tour").stdout
    for name, operations in [("bronze", ["MERGE"]), ("silver", ["WRITE", "OPTIMIZE"])]:
        table = LocalTable(dredge.home / "tour" / name)
        assert [table.info(version)["operation"] for version in table.versions()][1:] == operations
    read_before, of_before, read_after, of_after = map(int, re.search(r"read (\d+) of (\d+) .* reads (\d+) of (\d+)", shown).groups())
    assert read_after / of_after < read_before / of_before / 2


def test_the_demo_spares_a_table_that_is_not_its_own(dredge):
    dredge.sql("CREATE TABLE silver AS SELECT 1 AS mine")
    assert "silver" in dredge.run("demo", dredge.warehouse, code=2).stderr
    assert dredge.sql("SELECT * FROM silver").rows == [{"mine": 1}]


def read_screen(screen):
    try:
        return os.read(screen, 65536)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return b""


def test_progress_shows_on_a_terminal_only(proxied, proxy):
    assert proxied.sql(TWO_FILES).stderr == ""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    hold = proxy.hold("PUT", r"\.parquet$")
    job = proxied.using(TERM="xterm").start("optimize", "t", stderr=terminal)
    os.close(terminal)
    shown = b""
    while not re.search(rb"OPTIMIZE \[.*B/s.* left", shown):
        more = read_screen(screen)
        assert more, shown
        shown += more
    hold.release()
    while read_screen(screen):
        pass
    os.close(screen)
    assert finish(job).row["version"] == 2
