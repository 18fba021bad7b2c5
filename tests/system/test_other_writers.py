"""A rival commits while the proxy holds a job's commit; and many writers race with nothing held."""

import itertools
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.binary import PATIENCE_SECONDS, finish
from harness.proxy import COMMIT
from harness.rows import assert_same

SETUP = """
    CREATE TABLE t PARTITIONED BY (p) AS SELECT id, id % 3 AS p, 'old' AS v FROM range(6);
    INSERT INTO t SELECT id, id % 3, 'old' FROM range(6, 12)
"""
OLD = dict.fromkeys(range(12), "old")
NO_RETRIES = ["--set", "dredge.conflictRetries=0"]


def upsert(key, value):
    source = f"SELECT {key} AS id, {key % 3} AS p, '{value}' AS v"
    return f"MERGE INTO t USING ({source}) s ON t.id = s.id WHEN MATCHED THEN UPDATE SET v = t.v || s.v WHEN NOT MATCHED THEN INSERT *"


@pytest.fixture
def overtaken(direct, proxied, proxy):
    """Runs a job up to its commit, then the rival's script, then the rest of the job."""
    direct.sql(SETUP)

    def run(statement, rival, *flags, code=0):
        hold = proxy.hold("PUT", COMMIT)
        job = proxied.start("sql", statement, *flags)
        hold.wait(job)
        direct.sql(rival)
        hold.release()
        return finish(job, code)

    return run


def assert_values(table, values):
    assert_same(table.rows("id, v"), values.items())
    assert table.uncommitted() == table.journal() == []


@pytest.mark.parametrize("statement", ["OPTIMIZE t", "OPTIMIZE t ZORDER BY (id)"])
def test_optimize_drops_only_the_group_that_a_merge_touched(overtaken, s3_table, statement):
    ended = overtaken(statement, upsert(4, "+rival"), *NO_RETRIES)
    assert "1 of the 3 groups" in ended.stderr
    assert sorted(add["partitionValues"]["p"] for add in s3_table.actions(3, "add")) == ["0", "2"]
    assert_values(s3_table, OLD | {4: "old+rival"})


def test_optimize_survives_forty_appends(overtaken, s3_table):
    appends = ";".join(f"INSERT INTO t VALUES ({key}, {key % 3}, 'new')" for key in range(100, 140))
    result = overtaken("OPTIMIZE t", appends, *NO_RETRIES).row
    assert (result["version"], result["files_removed"]) == (42, 6)
    assert not any(action["dataChange"] for kind in ["add", "remove"] for action in s3_table.actions(42, kind))
    assert_values(s3_table, OLD | dict.fromkeys(range(100, 140), "new"))


def test_a_merge_ignores_an_append_that_cannot_match(overtaken, s3_table):
    ended = overtaken(upsert(4, "+job"), "INSERT INTO t VALUES (100, 1, 'new')", *NO_RETRIES)
    assert (ended.row["version"], ended.stderr) == (3, "")
    assert_values(s3_table, OLD | {4: "old+job", 100: "new"})


def test_a_merge_that_looks_at_unmatched_rows_minds_every_append(overtaken, s3_table):
    ended = overtaken(upsert(4, "+job") + " WHEN NOT MATCHED BY SOURCE THEN DELETE", "INSERT INTO t VALUES (100, 1, 'new')")
    assert "planning again" in ended.stderr
    assert_values(s3_table, {4: "old+job"})


@pytest.mark.parametrize("flags", [[], ["--job-id", "chosen"]], ids=["generated id", "chosen id"])
@pytest.mark.parametrize("key", [4, 100], ids=["both update", "both insert"])
def test_a_merge_plans_again_after_a_real_conflict(overtaken, s3_table, key, flags):
    assert "planning again" in overtaken(upsert(key, "+job"), upsert(key, "+rival"), *flags).stderr
    assert s3_table.version() == 3
    assert_values(s3_table, OLD | {key: OLD.get(key, "") + "+rival+job"})


def test_a_conflict_names_the_commit_and_the_files(overtaken, s3_table):
    message = overtaken(upsert(4, "+job"), upsert(4, "+rival"), *NO_RETRIES, code=3).stderr
    assert "version 2 (MERGE" in message and s3_table.actions(2, "remove")[0]["path"] in message
    assert s3_table.version() == 2
    assert_values(s3_table, OLD | {4: "old+rival"})


@pytest.mark.parametrize("first", [0, 100], ids=["a slice with rows", "an empty slice"])
def test_two_replacements_of_one_slice_never_mix(overtaken, s3_table, first):
    def replace(key, value):
        return f"INSERT INTO t REPLACE WHERE id BETWEEN {first} AND {first + 5} VALUES ({key}, {key % 3}, '{value}')"

    overtaken(replace(first, "job"), replace(first + 1, "rival"))
    assert_values(s3_table, {key: v for key, v in OLD.items() if not first <= key <= first + 5} | {first: "job"})


def test_two_writes_of_one_transaction_version_apply_once(overtaken, s3_table):
    script = "SET spark.databricks.delta.write.txnAppId = app; SET spark.databricks.delta.write.txnVersion = 1;"
    script += "INSERT INTO t VALUES (100, 1, 'new')"
    assert overtaken(script, script).row["version"] is None
    assert_values(s3_table, OLD | {100: "new"})


COMMITS = 200


def dredge_writer(dredge, table, writer):
    """Returns the rows that it was told are committed. Each writer has keys of its own, in files that OPTIMIZE mixes."""
    counts, keys, chance = {}, itertools.count(writer * 1_000_000), random.Random(writer)
    while table.version() < COMMITS:
        kind = chance.choice(["append", "merge", "merge", "optimize"]) if counts else "append"
        changes = {next(keys): 0} | ({chance.choice(list(counts)): 1} if kind == "merge" else {})
        values = "VALUES " + ", ".join(map(str, changes.items()))
        statement = {
            "append": f"INSERT INTO t {values}",
            "merge": f"MERGE INTO t USING (SELECT * FROM {values} AS s(id, n)) s ON t.id = s.id "
            "WHEN MATCHED THEN UPDATE SET n = t.n + s.n WHEN NOT MATCHED THEN INSERT *",
            "optimize": chance.choice(["OPTIMIZE t", "OPTIMIZE t ZORDER BY (id)"]),
        }[kind]
        process = dredge.start("sql", statement, "--threads", "1")
        _, message = process.communicate(timeout=PATIENCE_SECONDS)
        assert process.returncode in ([0] if kind == "append" else [0, 3]), message
        if process.returncode == 0 and kind != "optimize":
            counts |= {key: counts.get(key, 0) + n for key, n in changes.items()}
    return counts


def test_eight_writers_lose_and_double_nothing(dredge, table):
    dredge.sql("CREATE TABLE t (id BIGINT, n BIGINT)")
    command = [sys.executable, Path(__file__).with_name("delta_rs_writer.py"), table.url, str(COMMITS)]
    peers = [subprocess.Popen([*command, str(writer)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for writer in (6, 7)]
    dredge.started.extend(peers)
    assert [peer.stdout.readline() for peer in peers] == ["ready\n"] * 2
    with ThreadPoolExecutor(8) as pool:
        theirs = pool.map(lambda peer: dict(json.loads(finish(peer, stdin="go\n").stdout)), peers)
        ours = pool.map(lambda writer: dredge_writer(dredge, table, writer), range(6))
        acknowledged = [row for counts in [*ours, *theirs] for row in counts.items()]
    assert_same(table.rows(), acknowledged)
    assert_same(dredge.query("SELECT * FROM t"), acknowledged)
    infos = [table.info(version) for version in table.versions()]
    assert {info["operation"] for info in infos if "dredge" in info} >= {"WRITE", "MERGE", "OPTIMIZE"}
    assert any("dredge" not in info for info in infos)
