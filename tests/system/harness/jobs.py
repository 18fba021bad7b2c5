"""One job of each kind, with many tasks, and the rows that each must leave."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

PARTITIONS = 32


def setup(rows):
    """`t` has two files in each partition; `source` has the ids that follow, in as many files."""
    select = f"SELECT id, CAST(id % {PARTITIONS} AS INT) AS p, id * 7 % 1000 AS v, md5(CAST(id AS STRING)) AS text FROM range"
    return f"""
        CREATE TABLE t PARTITIONED BY (p) AS {select}({rows // 2});
        INSERT INTO t {select}({rows // 2}, {rows});
        CREATE TABLE source PARTITIONED BY (p) AS {select}({rows}, {2 * rows})
    """


def untouched(rows):
    ids = np.arange(rows)
    return ids, ids * 7 % 1000


def merged(rows):
    ids, v = untouched(rows)
    return ids, np.where(ids % 3 == 0, v + 1000, v)


@dataclass
class Job:
    sql: str
    leaves: Callable

    def arguments(self, rows):
        return ["sql", self.sql.format(rows=rows), "--job-id", "nightly", "--threads", "1", "--set", f"dredge.taskSize={rows}"]


# Applied twice, the MERGE and the backfill would both show it.
JOBS = {
    "merge": Job(
        "MERGE INTO t USING (SELECT id FROM range(0, {rows}, 3)) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET v = t.v + 1000, text = upper(t.text)",
        merged,
    ),
    "compact": Job("OPTIMIZE t", untouched),
    "zorder": Job("OPTIMIZE t ZORDER BY (v, text)", untouched),
    "backfill": Job("INSERT INTO t SELECT id, p, v, md5(text) FROM source", lambda rows: untouched(2 * rows)),
}


def assert_holds(table, expected):
    rows = table.rows("id, v").sort_by("id")
    np.testing.assert_array_equal(rows["id"].to_numpy(), expected[0])
    np.testing.assert_array_equal(rows["v"].to_numpy(), expected[1])
