"""Delta Spark on all the cores, with the settings that its users would choose for one machine."""

import os
import tempfile
from pathlib import Path

from process import TOOLS
from pyspark.sql import SparkSession


def session(compression: str) -> SparkSession:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    cores = len(os.sched_getaffinity(0))
    settings = {
        "spark.master": f"local[{cores}]",
        "spark.driver.memory": "8g",
        "spark.driver.extraClassPath": f"{TOOLS}/jars/*",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": str(Path(tempfile.gettempdir(), "dredge-race-warehouse")),
        "spark.sql.shuffle.partitions": str(2 * cores),
        "spark.databricks.delta.snapshotPartitions": str(cores),
        "spark.sql.parquet.compression.codec": compression,
    }
    return SparkSession.builder.config(map=dict(settings)).getOrCreate()
