"""The race's jobs, as Spark SQL. Every engine gets the same work and writes with the same compression."""

from dataclasses import dataclass

LINE_KEYS = ("l_orderkey", "l_linenumber")
SILVER = (
    "SELECT l_orderkey, l_linenumber, l_partkey, l_shipdate, upper(l_shipmode) AS mode, l_comment, "
    "CAST(l_extendedprice * (1 - l_discount) AS DECIMAL(18,4)) AS revenue, "
    "CAST(EXTRACT(YEAR FROM l_shipdate) AS INT) AS ship_year FROM bronze WHERE l_quantity > 2"
)
GOLD = (
    "SELECT o_custkey, o_orderpriority, count(*) AS n, CAST(sum(l_extendedprice) AS DECIMAL(28,2)) AS total "
    "FROM bronze JOIN orders ON l_orderkey = o_orderkey GROUP BY o_custkey, o_orderpriority"
)
# The tables that a query reads, and their folders.
SOURCES = {"bronze": "large", "orders": "orders"}
SMALL_MERGES = 100


@dataclass(frozen=True, kw_only=True)
class Setting:
    compression: str = "snappy"
    on_s3: bool = False


@dataclass(frozen=True)
class Optimize(Setting):
    table: str
    file_bytes: int
    zorder_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Merge(Setting):
    """One MERGE for each file of changes."""

    table: str
    changes: tuple[str, ...]
    keys: tuple[str, ...] = LINE_KEYS

    @property
    def on(self) -> str:
        return " AND ".join(f"t.{key} = s.{key}" for key in self.keys)


@dataclass(frozen=True)
class Create(Setting):
    query: str
    partition_by: str | None = None
    table = None


Job = Optimize | Merge | Create

TPCH: dict[str, Job] = {
    "compact": Optimize("small", 128 << 20),
    "compact-large": Optimize("large", 128 << 20),
    "zorder": Optimize("large", 8 << 20, ("l_partkey", "l_shipdate")),
    "merge-scattered": Merge("large", ("scattered",)),
    "merge-ends": Merge("large", ("ends",)),
    "merge-dv": Merge("large-dv", ("scattered",)),
    "silver": Create(SILVER, "ship_year"),
    "gold": Create(GOLD),
}
JOBS: dict[str, Job] = {
    **TPCH,
    "events-compact": Optimize("events", 128 << 20, compression="zstd"),
    "events-merge": Merge("events", ("events",), ("id",), compression="zstd"),
    "wide-compact": Optimize("wide", 128 << 20),
    "wide-merge": Merge("wide", ("wide",), ("id",)),
    "merge-every-column": Merge("large", ("every-column",)),
    "merge-half": Merge("large", ("half",)),
    "merge-100-small": Merge("recent", tuple(f"small-{number}" for number in range(SMALL_MERGES))),
    "s3-compact": Optimize("small", 128 << 20, on_s3=True),
    "s3-merge": Merge("large", ("scattered",), on_s3=True),
    **{f"zorder-{kind}": Optimize(kind, 1 << 20, ("x", "y")) for kind in ("uniform", "skewed", "prefixed")},
}


def statements(job: Job, inputs: str, target: str) -> list[str]:
    table = f"delta.`{target}`"
    if isinstance(job, Optimize):
        return [f"OPTIMIZE {table}" + (f" ZORDER BY ({', '.join(job.zorder_by)})" if job.zorder_by else "")]
    if isinstance(job, Merge):
        return [
            f"MERGE INTO {table} t USING (SELECT * FROM parquet.`{inputs}/changes/{name}.parquet`) s ON {job.on} "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
            for name in job.changes
        ]
    layout = f" PARTITIONED BY ({job.partition_by})" if job.partition_by else ""
    return [f"CREATE TABLE {table} USING delta{layout} AS {job.query}"]


def dredge_arguments(job: Job, inputs: str, target: str) -> list[str]:
    flags = ["--set", "spark.sql.parquet.compression.codec=zstd"] * (job.compression == "zstd")
    if isinstance(job, Optimize):
        order = ["--zorder-by", ",".join(job.zorder_by)] if job.zorder_by else []
        return ["optimize", target, "--target-size", str(job.file_bytes), *order, *flags]
    tables = [f"--table={name}={inputs}/{folder}" for name, folder in SOURCES.items()]
    return ["sql", ";".join(statements(job, inputs, target)), *tables, *flags]
