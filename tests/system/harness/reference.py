"""What Delta Spark makes of a seed's random table and statements. It is recorded in a folder, so that Spark runs each only once."""

import json
import random
import re
import shutil
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import pyarrow.parquet as pq
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from harness.random_sql import FORMULA, IDENTITY_START, Author, spelled
from harness.spark import name
from harness.table import LocalTable

# Spark's errors that dredge reports with exit 4. Its others are wrong requests, exit 2.
REFUSED_DATA = re.compile("OVERFLOW|OUT_OF_RANGE|VIOLAT|NOT_NULL|MULTIPLE_SOURCE_ROW|REPLACE_WHERE_MISMATCH")

# Sound statements that only Spark refuses: its error, and what the statement looks like.
ONLY_SPARK_REFUSES = {
    "OPTIMIZE_FULL_NOT_SUPPORTED": "OPTIMIZE .* FULL",
    "MULTIPLE_SOURCE_ROW": "(?!.*WHEN MATCHED).*BY SOURCE.*",
    "MERGE_UNRESOLVED_EXPRESSION": "MERGE .*= DEFAULT.*",
    # A check within Spark fails when deletion vectors meet a null-safe key.
    "did not match any merge clause": "MERGE .* ON t.k <=> s.k .*",
}

# Steps that only pay on large tables. Without skipping, Spark's rows also owe nothing to statistics.
SHORTCUTS = {
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.subexpressionElimination.enabled": "false",
    "spark.sql.leafNodeDefaultParallelism": "1",
    "spark.databricks.delta.stats.skipping": "false",
    "spark.databricks.delta.merge.materializeSource": "none",
    "spark.databricks.delta.merge.repartitionBeforeWrite.enabled": "false",
}


@dataclass
class Step:
    """A statement, the exit code that Spark's answer amounts to, and the table's version afterwards."""

    text: str
    settings: dict
    code: int
    message: str
    version: int

    def only_spark_refuses(self):
        return any(error in self.message and re.fullmatch(form, self.text) for error, form in ONLY_SPARK_REFUSES.items())


@contextmanager
def configured(spark, settings):
    for setting in settings.items():
        spark.conf.set(*setting)
    try:
        yield
    finally:
        for setting in settings:
            spark.conf.unset(setting)


def run(spark, text, settings, table):
    """The exit code that dredge would give, and the message."""
    try:
        with configured(spark, SHORTCUTS | settings):
            spark.sql(text.replace("$t", name(table)))
        return 0, ""
    except (PySparkException, Py4JJavaError) as error:
        message = str(error).split("JVM stacktrace")[0].split("\n\tat ")[0]
        message += "".join(re.findall(r"\nCaused by: .*", str(error)))
        return 4 if REFUSED_DATA.search(message) else 2, message[:600]


def latest(table, kind):
    return next(actions[0] for version in reversed(table.versions()) if (actions := table.actions(version, kind)))


def fields_of(table):
    return json.loads(latest(table, "metaData")["schemaString"])["fields"]


def columns_of(table):
    """All but the identity column, whose values are each engine's own."""
    return ", ".join(each["name"] for each in fields_of(table) if each["name"] != "id")


def feed_of(table):
    """The query for the changes since the last one to a column, other than an addition; Spark reads none across that."""
    start, kept = 0, set()
    for version in table.versions():
        for metadata in table.actions(version, "metaData"):
            columns = {(each["name"], spelled(each["type"])) for each in json.loads(metadata["schemaString"])["fields"]}
            start, kept = start if kept <= columns else version + 1, columns
    if "delta.enableChangeDataFeed" in latest(table, "metaData")["configuration"] and start <= table.version():
        return f"SELECT {columns_of(table)}, _change_type, _commit_version FROM table_changes('{name(table)}', {start})"
    return None


def create(spark, design, table):
    if not design.identity_step and design.layout != "generated":
        spark.sql(design.text.replace("$t", name(table)))
        return
    jvm, session = spark._jvm, spark._jsparkSession
    tables = jvm.io.delta.tables.DeltaTable
    columns = jvm.org.apache.spark.sql.types.StructType.fromDDL(", ".join(design.columns))
    builder = tables.create(session).location(table.url).addColumns(columns)
    if design.layout == "generated":
        builder.addColumn(tables.columnBuilder(session, "p").dataType("DATE").generatedAlwaysAs(FORMULA).build())
    if design.identity_step:
        counter = tables.columnBuilder(session, "id").dataType("BIGINT")
        builder.addColumn(counter.generatedAlwaysAsIdentity(IDENTITY_START, design.identity_step).build())
    if design.layout == "cluster":
        builder.clusterBy(jvm.PythonUtils.toSeq(["k"]))
    elif design.layout:
        builder.partitionedBy(jvm.PythonUtils.toSeq(["p"]))
    for key, value in design.properties.items():
        builder.property(f"delta.{key}", value)
    builder.execute()


def record(spark, seed, count, folder):
    """Leaves Spark's `table`, its last `rows.parquet` and `feed.parquet`, and then `steps.json`."""
    shutil.rmtree(folder, ignore_errors=True)
    author, table = Author(random.Random(seed)), LocalTable(folder / "table")
    design = author.design()
    create(spark, design, table)
    steps = [Step(design.text, {}, 0, "", 0)]
    for number in range(count):
        statement = author.statement(latest(table, "metaData"), fields_of(table), design.layout == "cluster", number == 0)
        answer = run(spark, statement.text, statement.settings, table)
        steps.append(Step(statement.text, statement.settings, *answer, table.version()))
    for file, query in {"rows": f"SELECT {columns_of(table)} FROM {name(table)}", "feed": feed_of(table)}.items():
        if query:
            pq.write_table(spark.sql(query).toArrow(), folder / f"{file}.parquet")
    (folder / "steps.json").write_text(json.dumps([asdict(step) for step in steps], indent=1))


def steps_of(spark, seed, count, folder):
    """The creation of the table, and then `count` statements."""
    if not (folder / "steps.json").exists():
        record(spark, seed, count, folder)
    return [Step(**step) for step in json.loads((folder / "steps.json").read_text())]
