"""Real Delta Spark, set up for many small statements on one machine."""

import os
import sys
from contextlib import contextmanager

from pyspark.sql import SparkSession

from harness.servers import tool

SETTINGS = {
    "spark.master": "local[2]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.sources.default": "delta",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.shuffle.partitions": "1",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "2",
    # Compiling code takes far longer than running these statements.
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.cache.maxEntries": "1000",
    "spark.sql.artifact.isolation.enabled": "false",
    # So do describing plans, inferring filters, and clearing large buffers.
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.maxPlanStringLength": "100",
    "spark.sql.ui.retainedExecutions": "10",
    "spark.sql.dataFrameQueryContext.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.buffer.pageSize": "256k",
    "spark.broadcast.compress": "false",
    "spark.shuffle.compress": "false",
}


@contextmanager
def session(folder):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_LOCAL_HOSTNAME": "localhost", "PYSPARK_PYTHON": sys.executable}
    places = {
        "spark.driver.extraClassPath": f"{tool('jars')}/*",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.local.dir": str(folder),
    }
    spark = SparkSession.builder.config(map=SETTINGS | places).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    try:
        yield spark
    finally:
        spark.stop()


def name(table):
    return f"delta.`{table.url}`"
