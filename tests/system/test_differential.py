"""Random statements on dredge and on Delta Spark, each with its own copy of a random table.

After every statement the two must agree on whether it failed and why, on the schema, the rows and the change feed.
With an odd seed, Spark also takes turns with dredge on dredge's copy. At the end dredge reads both copies and Spark
reads dredge's, through their checkpoints and from the JSON log alone.

DREDGE_DIFF_SEEDS (`first-last`, or a list with commas) and DREDGE_DIFF_STATEMENTS (for each seed) size the run.
DREDGE_DIFF_RECORDS names a folder that keeps Spark's side from one run to the next."""

import json
import os
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from harness import reference
from harness.binary import PATIENCE_SECONDS
from harness.reference import columns_of, feed_of, fields_of, latest
from harness.rows import assert_same
from harness.spark import name
from harness.table import LocalTable

STATEMENTS = int(os.environ.get("DREDGE_DIFF_STATEMENTS", 12))
SEEDS = [
    seed
    for ends in (part.split("-") for part in os.environ.get("DREDGE_DIFF_SEEDS", "0-2").split(","))
    for seed in range(int(ends[0]), int(ends[-1]) + 1)
]
SPARKS_SHARE = 0.15


def outline(json_value):
    """A schema without what each engine chooses for itself."""
    if isinstance(json_value, list):
        return [outline(each) for each in json_value]
    if not isinstance(json_value, dict):
        return json_value
    own = ("delta.columnMapping.", "delta.identity.highWaterMark")
    return {key: outline(value) for key, value in json_value.items() if not key.startswith(own)}


def without_checkpoints(table):
    copy = LocalTable(f"{table.path}-json")
    shutil.copytree(table.path, copy.path, ignore=shutil.ignore_patterns("*checkpoint*", "_sidecars", "*.crc"))
    return copy


class Pair:
    """dredge's table, and Spark's as it was after the same statement."""

    def __init__(self, dredge, spark, record):
        self.dredge, self.spark, self.record = dredge, spark, record
        self.ours, self.theirs = (LocalTable(Path(dredge.warehouse, side)) for side in ("ours", "theirs"))
        shutil.copytree(record / "table", self.theirs.path, ignore=shutil.ignore_patterns("0" * 16 + "*", "_last_checkpoint", ".*"))

    def reveal(self, versions):
        for version in versions:
            for file in (self.record / "table" / "_delta_log").glob(f"{version:020}.*"):
                shutil.copy(file, self.theirs.path / "_delta_log")

    def on_dredge(self, step):
        flags = [f"--set={setting}={value}" for setting, value in step.settings.items()]
        process = self.dredge.start("sql", step.text.replace("$t", name(self.ours)), *flags)
        message = process.communicate(timeout=PATIENCE_SECONDS)[1]
        return process.returncode, message

    def create(self, step, by_spark):
        print(f"{step.text}; --{' by Spark' * by_spark}")
        self.reveal([0])
        if by_spark:
            shutil.copytree(self.theirs.path / "_delta_log", self.ours.path / "_delta_log", ignore=shutil.ignore_patterns("_*"))
        else:
            assert self.on_dredge(step) == (0, "")
        self.has_feed, self.has_row_ids = (word in step.text for word in ("ChangeDataFeed", "RowTracking"))

    def step(self, step, by_spark):
        print(f"{step.text}; -- {step.settings or ''}{' by Spark' * by_spark}")
        tables = (self.ours, self.theirs)
        before = [table.version() for table in tables]
        self.reveal(range(before[1] + 1, step.version + 1))
        code, message = reference.run(self.spark, step.text, step.settings, self.ours) if by_spark else self.on_dredge(step)
        assert code == step.code, f"ours: {message}\nSpark's: {step.message}"
        assert code != 0 or not message, "a warning"
        assert code == 0 or self.ours.version() == before[0]
        assert outline(fields_of(self.ours)) == outline(fields_of(self.theirs))
        if before == [table.version() for table in tables]:
            return

        columns = columns_of(self.theirs)
        queries = [f"SELECT {side} AS side, {columns} FROM {name(table)}" for side, table in enumerate(tables)]
        for side, table in enumerate(tables):
            if self.has_feed and table.version() > before[side]:
                queries.append(f"SELECT {side} AS side, {columns}, _change_type FROM table_changes('{name(table)}', {before[side] + 1})")
        found = [[], []]
        for row in self.dredge.sql(";".join(queries)).rows:
            found[row.pop("side")].append((json.dumps(row),))
        assert_same(*found, "the rows and the changes")

    def check_reads(self):
        expected, bare = pq.read_table(self.record / "rows.parquet"), without_checkpoints(self.ours)
        columns = columns_of(self.theirs)
        for table in (self.ours, bare, self.theirs, without_checkpoints(self.theirs)):
            assert_same(self.dredge.query(f"SELECT {columns} FROM {name(table)}"), expected, f"{table.path.name} by dredge")
        unique = ["id"] * any(each["name"] == "id" for each in fields_of(self.ours)) + ["_metadata.row_id"] * self.has_row_ids
        for table in (self.ours, bare):
            rows = self.spark.sql(f"SELECT {', '.join([columns, *unique])} FROM {name(table)}").toArrow()
            assert_same(rows.select(expected.column_names), expected, f"{table.path.name} by Spark")
            for values in rows.drop_columns(expected.column_names).columns:
                assert len(values.drop_null().unique()) == len(values)

        if (ours := feed_of(self.ours)) and (theirs := feed_of(self.theirs)):
            feed, expected = self.spark.sql(ours).toArrow(), pq.read_table(self.record / "feed.parquet")
            assert_same(self.dredge.query(ours), feed, "our feed by dredge")
            assert_same(self.dredge.query(theirs), expected, "Spark's feed by dredge")
            assert_same(feed.drop_columns("_commit_version"), expected.drop_columns("_commit_version"), "the feeds by Spark")

        protocols = [latest(table, "protocol") for table in (self.ours, self.theirs)]
        ours, theirs = ((each["minReaderVersion"], sorted(each.get("readerFeatures", []))) for each in protocols)
        assert ours == theirs


@pytest.mark.parametrize("seed", SEEDS)
def test_dredge_and_spark_agree(dredge, spark, tmp_path, seed):
    record = Path(os.environ.get("DREDGE_DIFF_RECORDS", tmp_path), f"{seed}-{STATEMENTS}")
    creation, *steps = reference.steps_of(spark, seed, STATEMENTS, record)
    pair, turns = Pair(dredge, spark, record), random.Random(seed)
    pair.create(creation, by_spark="Iceberg" in creation.text or seed % 3 == 2)
    for step in steps:
        if not step.only_spark_refuses():
            pair.step(step, by_spark=seed % 2 == 1 and turns.random() < SPARKS_SHARE)
    pair.check_reads()
