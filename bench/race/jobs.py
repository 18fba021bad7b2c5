"""The race's jobs, as Spark SQL. Every engine gets the same work and writes snappy Parquet."""

from dataclasses import dataclass

ON = "t.l_orderkey = s.l_orderkey AND t.l_linenumber = s.l_linenumber"
ZORDER_BY = ("l_partkey", "l_shipdate")
SILVER = (
    "SELECT l_orderkey, l_linenumber, l_partkey, l_shipdate, upper(l_shipmode) AS mode, l_comment, "
    "CAST(l_extendedprice * (1 - l_discount) AS DECIMAL(18,4)) AS revenue, "
    "CAST(EXTRACT(YEAR FROM l_shipdate) AS INT) AS ship_year FROM bronze WHERE l_quantity > 2"
)
GOLD = (
    "SELECT o_custkey, o_orderpriority, count(*) AS n, CAST(sum(l_extendedprice) AS DECIMAL(28,2)) AS total "
    "FROM bronze JOIN orders ON l_orderkey = o_orderkey GROUP BY o_custkey, o_orderpriority"
)


@dataclass(frozen=True)
class Optimize:
    table: str
    file_bytes: int
    zorder_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Merge:
    table: str
    changes: str


@dataclass(frozen=True)
class Create:
    query: str
    partition_by: str | None = None
    table = None


Job = Optimize | Merge | Create

JOBS: dict[str, Job] = {
    "compact": Optimize("small", 128 << 20),
    "compact-large": Optimize("large", 128 << 20),
    "zorder": Optimize("large", 8 << 20, ZORDER_BY),
    "merge-scattered": Merge("large", "scattered.parquet"),
    "merge-ends": Merge("large", "ends.parquet"),
    "merge-dv": Merge("large-dv", "scattered.parquet"),
    "silver": Create(SILVER, "ship_year"),
    "gold": Create(GOLD),
}


def statement(job: Job, inputs: str, target: str) -> str:
    """The job as one statement. Its query reads the tables `bronze` and `orders`."""
    table = f"delta.`{target}`"
    if isinstance(job, Optimize):
        return f"OPTIMIZE {table}" + (f" ZORDER BY ({', '.join(job.zorder_by)})" if job.zorder_by else "")
    if isinstance(job, Merge):
        return (
            f"MERGE INTO {table} t USING (SELECT * FROM parquet.`{inputs}/{job.changes}`) s ON {ON} "
            "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
        )
    layout = f" PARTITIONED BY ({job.partition_by})" if job.partition_by else ""
    return f"CREATE TABLE {table} USING delta{layout} AS {job.query}"
