"""Has Spark write a table of events, a few small files for each day, and some changes to it.

usage: events.py FOLDER
"""

import sys

from delta_spark import session

ROWS, DAYS, BATCHES = 2_000_000, 10, 20
EVENTS = f"""
SELECT regexp_replace(md5(string(id)), '(.{{8}})(.{{4}})(.{{4}})(.{{4}})(.{{12}})', '$1-$2-$3-$4-$5') AS id,
       date_add(DATE'2030-01-01', int(id % {DAYS})) AS day,
       timestamp_millis(1893456000000 + id % {DAYS} * 86400000 + id * 40) AS at,
       bigint(pow(rand(1), 6) * 1000000) AS user_id,
       concat('kind-', int(pow(rand(2), 4) * 40)) AS kind,
       IF(rand(3) < 0.7, NULL, round(exp(rand(4) * 8), 2)) AS amount,
       named_struct('os', concat('os-', int(pow(rand(5), 3) * 8)), 'width', 320 + 8 * int(rand(6) * 200)) AS device,
       transform(sequence(0, int(rand(7) * 3)), n -> concat('tag-', (id + n) % 97)) AS tags,
       map('page', concat('/item/', int(pow(rand(8), 3) * 50000))) AS properties
FROM range(0, {ROWS}, 1, {BATCHES})
"""

if __name__ == "__main__":
    spark, home = session("zstd"), sys.argv[1]
    spark.sql(EVENTS).write.format("delta").partitionBy("day").save(f"{home}/events")
    updates = spark.read.format("delta").load(f"{home}/events").where("pmod(hash(id), 100) = 0")
    updates = updates.withColumn("kind", updates.kind.substr(1, 4))
    inserts = updates.where("pmod(hash(id), 500) = 0")
    changes = updates.union(inserts.withColumn("id", inserts.id.substr(1, 35)))
    spark.conf.set("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MICROS")
    changes.coalesce(1).write.parquet(f"{home}/changes/events.parquet")
