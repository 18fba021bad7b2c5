"""Random statements on dredge and on Delta Spark, each with its own copy of a random table.

After every statement the two must agree on whether it failed and why, on the schema, the rows and the change feed.
With an odd seed, Spark also takes turns with dredge on dredge's copy. At the end both engines read both copies,
through their checkpoints and from the JSON log alone.

DREDGE_DIFF_SEEDS (`first-last`, or a list with commas) and DREDGE_DIFF_STATEMENTS (for each seed) size the run."""

import json
import os
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from harness.binary import PATIENCE_SECONDS
from harness.random_sql import Author, spelled
from harness.rows import assert_same
from harness.spark import name
from harness.table import LocalTable

STATEMENTS = int(os.environ.get("DREDGE_DIFF_STATEMENTS", 12))
SEEDS = [
    seed
    for ends in (part.split("-") for part in os.environ.get("DREDGE_DIFF_SEEDS", "0-2").split(","))
    for seed in range(int(ends[0]), int(ends[-1]) + 1)
]

# Spark's errors that dredge reports with exit 4. Its others are wrong requests, exit 2.
REFUSED_DATA = re.compile("OVERFLOW|OUT_OF_RANGE|VIOLAT|NOT_NULL|MULTIPLE_SOURCE_ROW|REPLACE_WHERE_MISMATCH")


@pytest.fixture(scope="module")
def tally(request):
    tally = Counter()
    yield tally
    with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\ndifferential test: {tally['agreed']} statements agreed ({tally['refused']} of them refused) on {tally['tables']} tables")


def latest(table, kind):
    return next(actions[0] for version in reversed(table.versions()) if (actions := table.actions(version, kind)))


def fields_of(table):
    return json.loads(latest(table, "metaData")["schemaString"])["fields"]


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
    def __init__(self, dredge, spark, seed):
        self.dredge, self.spark, self.random = dredge, spark, random.Random(seed)
        self.author, self.takes_turns = Author(self.random), seed % 2 == 1
        self.ours, self.theirs = (LocalTable(Path(dredge.warehouse, side)) for side in ("ours", "theirs"))
        # Spark reads no feed across a change of columns other than an addition.
        self.feed_starts = [0, 0]

    def on_spark(self, text, settings, table):
        """The exit code that dredge would give, and the message."""
        for setting in settings.items():
            self.spark.conf.set(*setting)
        try:
            self.spark.sql(text.replace("$t", name(table)))
            return 0, ""
        except (PySparkException, Py4JJavaError) as error:
            message = str(error).split("JVM stacktrace")[0].split("\n\tat ")[0]
            return 4 if REFUSED_DATA.search(message) else 2, message[:600]
        finally:
            for setting in settings:
                self.spark.conf.unset(setting)

    def on_dredge(self, text, settings, table):
        flags = [f"--set={setting}={value}" for setting, value in settings.items()]
        process = self.dredge.start("sql", text.replace("$t", name(table)), *flags)
        message = process.communicate(timeout=PATIENCE_SECONDS)[1]
        return process.returncode, message

    def create(self):
        text, creator = self.author.create()
        creator = creator or self.random.choice(["dredge", "dredge", "spark"])
        print(f"{text}; -- by {creator}")
        assert (self.on_spark if creator == "spark" else self.on_dredge)(text, {}, self.ours) == (0, "")
        shutil.copytree(self.ours.path, self.theirs.path)
        self.has_feed, self.has_row_ids, self.is_clustered = (word in text for word in ("ChangeDataFeed", "RowTracking", "CLUSTER"))

    def columns(self):
        """All but the identity column, whose values are each engine's own."""
        return ", ".join(each["name"] for each in fields_of(self.theirs) if each["name"] != "id")

    def step(self, is_first):
        """Returns whether the statement was refused."""
        tables, fields = (self.ours, self.theirs), fields_of(self.theirs)
        statement = self.author.statement(latest(self.theirs, "metaData"), fields, self.is_clustered, is_first)
        is_sparks_turn = self.takes_turns and self.random.random() < 0.3
        print(f"{statement.text}; -- {statement.settings or ''}{' by Spark' * is_sparks_turn}")
        before = [table.version() for table in tables]
        expected = self.on_spark(statement.text, statement.settings, self.theirs)
        actual = (self.on_spark if is_sparks_turn else self.on_dredge)(statement.text, statement.settings, self.ours)
        assert actual[0] == expected[0], f"dredge: {actual}\nSpark: {expected}"
        assert outline(fields_of(self.ours)) == outline(fields_of(self.theirs))

        queries = [f"SELECT {side} AS side, {self.columns()} FROM {name(table)}" for side, table in enumerate(tables)]
        for side, table in enumerate(tables):
            if self.has_feed and table.version() > before[side]:
                changes = f"table_changes('{name(table)}', {before[side] + 1})"
                queries.append(f"SELECT {side} AS side, {self.columns()}, _change_type FROM {changes}")
        found = [[], []]
        for row in self.dredge.sql(";".join(queries)).rows:
            found[row.pop("side")].append((json.dumps(row),))
        assert_same(*found, "the rows and the changes")

        kept = {(each["name"], spelled(each["type"])) for each in fields_of(self.theirs)}
        if not {(each["name"], spelled(each["type"])) for each in fields} <= kept:
            self.feed_starts = [table.version() + 1 for table in tables]
        return actual[0] != 0

    def check_reads(self):
        def by_spark(query):
            return self.spark.sql(query).toArrow()

        def rows(table):
            return f"SELECT {self.columns()} FROM {name(table)}"

        expected, bare = by_spark(rows(self.theirs)), without_checkpoints(self.ours)
        for table in (self.ours, bare):
            assert_same(by_spark(rows(table)), expected, f"{table.path.name} by Spark")
        for table in (self.ours, bare, self.theirs, without_checkpoints(self.theirs)):
            assert_same(self.dredge.query(rows(table)), expected, f"{table.path.name} by dredge")

        starts = list(zip((self.ours, self.theirs), self.feed_starts, strict=True))
        if self.has_feed and all(start <= table.version() for table, start in starts):
            ours, theirs = (f"FROM table_changes('{name(table)}', {start})" for table, start in starts)
            changes = f"SELECT {self.columns()}, _change_type"
            feed = by_spark(f"{changes}, _commit_version {ours}")
            assert_same(self.dredge.query(f"{changes}, _commit_version {ours}"), feed, "our feed by dredge")
            assert_same(feed.drop_columns("_commit_version"), by_spark(f"{changes} {theirs}"), "the feeds by Spark")

        unique = ["id"] * any(each["name"] == "id" for each in fields_of(self.ours)) + ["_metadata.row_id"] * self.has_row_ids
        for values in by_spark(f"SELECT {', '.join(unique)} FROM {name(self.ours)}").columns if unique else []:
            assert len(values.drop_null().unique()) == len(values)


@pytest.mark.parametrize("seed", SEEDS)
def test_dredge_and_spark_agree(dredge, spark, tally, seed):
    pair = Pair(dredge, spark, seed)
    pair.create()
    for number in range(STATEMENTS):
        tally["refused"] += pair.step(is_first=number == 0)
        tally["agreed"] += 1
    pair.check_reads()
    tally["tables"] += 1
