"""The corpus in tests/spark, whose README gives its format, and how Spark is asked for its answers.

`python -m harness.corpus`, run in tests/system, records the answers again.
"""

import re
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

FILES = sorted((Path(__file__).parents[2] / "spark").glob("*.txt"))
BATCH = 40
ERROR = "error"


@dataclass
class Case:
    line: int
    sql: str
    arrow: str
    recorded: str
    # The statements before it.
    setup: tuple
    # What an expression is selected from; None for a query.
    relation: str | None


def cases(path):
    setup, relation = (), None
    for number, line in enumerate(path.read_text().splitlines()):
        if line.startswith(("SET ", "CREATE ")):
            setup += (line,)
        elif line.startswith("FROM "):
            relation = line
        elif line and not line.startswith("#"):
            sql, arrow, recorded = [*re.split(" (==>|=/=>) ", line, maxsplit=1), "==>", ""][:3]
            yield Case(number, sql, arrow, recorded, setup, None if re.match(r"\(*(SELECT|WITH|VALUES) ", sql) else relation)


def answer(types, rows):
    return f"{', '.join(types)} [{' | '.join(rows)}]"


def batch_answers(ask, batch):
    """`ask` gives a query's types and rows, or None if it fails."""
    first = batch[0]
    columns = ", ".join(f"{case.sql} AS c{case.line}" for case in batch)
    result = ask(first.setup, f"SELECT {columns} {first.relation}" if first.relation else first.sql)
    if result is None:
        step = max(1, len(batch) // 8)
        parts = [batch[start : start + step] for start in range(0, len(batch), step)]
        return [ERROR] if len(batch) == 1 else [found for part in parts for found in batch_answers(ask, part)]
    types, rows = result
    if first.relation:
        return [answer([kind], [row[column] for row in rows]) for column, kind in enumerate(types)]
    rows = ["; ".join(row) for row in rows]
    return [answer(types, rows if "ORDER BY" in first.sql else sorted(rows))]


def answers(ask, wanted):
    """Each case with Spark's answer. Expressions that are not known to fail share a query."""

    def kind(case):
        return case.setup, case.relation or "", case.line if case.recorded == ERROR or not case.relation else -1

    for _, group in groupby(sorted(wanted, key=kind), kind):
        group = list(group)
        for batch in (group[start : start + BATCH] for start in range(0, len(group), BATCH)):
            yield from zip(batch, batch_answers(ask, batch), strict=True)


def asker(spark):
    """Asks in a session of its own."""
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    spark, done = spark.newSession(), []

    def ask(setup, query):
        for statement in setup[len(done) :]:
            spark.sql(statement)
            done.append(statement)
        try:
            frame = spark.sql(query)
            names = [f"c{column}" for column in range(len(frame.columns))]
            rows = frame.toDF(*names).selectExpr(*[f"coalesce(string({name}), 'NULL')" for name in names]).collect()
            return [kind for _, kind in frame.dtypes], rows
        except (PySparkException, Py4JJavaError):
            return None

    return ask


def record(ask, path, wanted):
    lines = path.read_text().splitlines()
    for case, found in answers(ask, wanted):
        lines[case.line] = f"{case.sql} {case.arrow} {found}"
    path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    from harness.spark import session

    with tempfile.TemporaryDirectory() as folder, session(Path(folder)) as root:
        for file in FILES:
            record(asker(root), file, cases(file))
