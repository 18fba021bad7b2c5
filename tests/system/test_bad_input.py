"""Each refusal has its exit code, says what is wrong, and leaves every file as it was."""

import json
import re

import pytest

from harness.table import LocalTable

SETUP = """
    CREATE TABLE t (id BIGINT NOT NULL, amount INT, day STRING) PARTITIONED BY (day);
    INSERT INTO t VALUES (1, 10, 'mon'), (4711, 2147483647, 'tue');
    INSERT INTO t VALUES (2, 20, 'mon')
"""
UPSERT = "MERGE INTO t USING (SELECT * FROM VALUES {} AS s(id, amount, day)) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *"
WRITES = ["OPTIMIZE t", "DELETE FROM t WHERE id = 1", "UPDATE t SET amount = 0", "INSERT INTO t VALUES (3, 0, 'wed')"]
WRITES += [UPSERT.format("(1, 0, 'mon')")]


@pytest.fixture
def refusal(dredge):
    """Runs a command that must fail, and returns its message."""
    dredge.sql(SETUP)
    warehouse = LocalTable(dredge.warehouse)

    def run(code, *arguments):
        before = warehouse.files()
        ended = dredge.run(*arguments, code=code)
        assert warehouse.files() == before
        assert ended.stdout == "" and "panick" not in ended.stderr
        return ended.stderr

    return run


@pytest.mark.parametrize(
    ("code", "statement", "message"),
    [
        (2, "DELETE FROM t\nWHERE id = = 1", r"(?i)line:? 2\W+column:? 12"),
        (2, "SELECT amont FROM t", r"amont.*Did you mean `amount`"),
        (2, "UPDATE t SET amont = 1", r"amont.*Did you mean `amount`"),
        (2, "OPTIMIZE t ZORDER BY (amont)", r"amont.*Did you mean `amount`"),
        (2, "OPTIMIZE t WHERE amount > 1", "partition columns"),
        (2, "SELECT * FROM nowhere", "nowhere"),
        (2, "SELECT * FROM t VERSION AS OF 99", "99"),
        (2, "SELECT * FROM parquet.`absent.parquet`", r"absent\.parquet"),
        (2, "INSERT INTO t VALUES (3, 'wed')", "3 columns"),
        (2, "CREATE TABLE t AS SELECT 1 AS a", "already exists"),
        (2, "SET dredge.taskSiz = 1", r"dredge\.taskSize"),
        (4, UPSERT.format("(4711, 1, 'tue'), (4711, 2, 'tue')"), "4711"),
        (4, "UPDATE t SET amount = amount + 1", "(?i)overflow"),
        (4, "INSERT INTO t VALUES (3, 3000000000, 'wed')", "3000000000"),
        (4, "INSERT INTO t SELECT IF(id < 500000, id, NULL), 0, 'wed' FROM range(500001)", "NOT NULL"),
        (4, "INSERT INTO t REPLACE WHERE day = 'mon' VALUES (3, 0, 'wed')", "REPLACE WHERE"),
        (4, "CREATE TABLE u AS SELECT CAST(day AS INT) AS n FROM t", "mon|tue"),
    ],
)
def test_a_bad_statement(refusal, code, statement, message):
    assert re.search(message, refusal(code, "sql", statement), re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "-f", "absent.sql"], "absent.sql"),
        (["sql", "OPTIMIZE t", "--memory", "plenty"], "plenty"),
        (["sql", "OPTIMIZE t", "--output", "rows.xls"], ".parquet"),
        (["sql", "OPTIMIZE t", "--job-id", "../up"], "job id"),
        (["optimize", "nowhere"], "nowhere"),
        (["merge", "t", "--source", "absent.csv", "--on", "id"], "absent.csv"),
        (["merge", "t", "--source", "absent.csv"], "--on"),
    ],
)
def test_a_bad_command(refusal, arguments, message):
    assert message in refusal(2, *arguments)


def test_a_script_stops_at_its_first_error(dredge, table):
    dredge.sql("CREATE TABLE t AS SELECT 1 AS n; INSERT INTO t VALUES (2, 2); INSERT INTO t VALUES (3)", code=2)
    assert table.versions() == [0]


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "overwritten": lambda path: path.write_bytes(b"\xff" * path.stat().st_size),
    "bad pages": lambda path: path.write_bytes(b"PAR1" + b"\xff" * 40 + path.read_bytes()[44:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_data_file_is_named(refusal, table, damage):
    path = table.path / table.actions(2, "add")[0]["path"]
    DAMAGE[damage](path)
    for statement in ["OPTIMIZE t", "OPTIMIZE t ZORDER BY (id)", "DELETE FROM t WHERE id % 2 = 0", "CREATE TABLE u AS SELECT * FROM t"]:
        assert path.name in refusal(1, "sql", statement)


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_commit_is_named(refusal, table, damage):
    DAMAGE[damage](table.path / "_delta_log" / f"{1:020}.json")
    assert re.search(rf"{1:020}\.json|version 1\b", refusal(1, "sql", "OPTIMIZE t"))


def require(table, **protocol):
    (table.path / "_delta_log" / f"{3:020}.json").write_text(json.dumps({"protocol": {"minWriterVersion": 7, **protocol}}))


def test_an_unknown_writer_feature_stops_writes_only(dredge, refusal, table):
    require(table, minReaderVersion=1, writerFeatures=["teleportation"])
    for statement in WRITES:
        assert "teleportation" in refusal(5, "sql", statement)
    assert dredge.sql("SELECT count(*) AS n FROM t").row == {"n": 3}


@pytest.mark.parametrize("feature", ["teleportation", "catalogManaged"])
def test_an_unknown_reader_feature_stops_everything(refusal, table, feature):
    require(table, minReaderVersion=3, readerFeatures=[feature], writerFeatures=[feature])
    for statement in ["SELECT * FROM t", *WRITES]:
        assert feature in refusal(5, "sql", statement)
