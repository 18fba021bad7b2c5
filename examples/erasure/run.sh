#!/bin/sh
# Erases one customer from every table, and then from every file.
. "$(dirname "$0")/../start.sh"
# Uncompressed files let grep see what they hold.
export DREDGE_SET=spark.sql.parquet.compression.codec=uncompressed
address=forget-me@example.org

dredge backfill pipeline.yaml

echo "Delete at the top; the next run takes the rows out of every table below, the quarantine included."
# The log records a statement's condition, so the address is read from a file.
printf 'email\n%s\n' "$address" > request.csv
for table in bronze bronze_quarantine; do
    dredge sql "DELETE FROM $table WHERE email IN (SELECT email FROM csv.\`request.csv\`)"
done
dredge backfill pipeline.yaml

echo "Old versions, rows behind deletion vectors, change files and the landing file still hold the address:"
for place in landing lake/bronze lake/bronze/_change_data lake/bronze_quarantine lake/silver lake/silver_quarantine lake/gold; do
    grep -rl "$address" "$place"
done

rm landing/orders.json request.csv
for table in bronze bronze_quarantine silver silver_quarantine gold; do
    dredge sql "SET spark.databricks.delta.retentionDurationCheck.enabled = false;
                REORG TABLE $table APPLY (PURGE);
                VACUUM $table RETAIN 0 HOURS"
done

if grep -rl "$address" lake landing; then
    echo "These files still hold it." >&2
    exit 1
fi
echo "No file holds it, the other customers are as they were, and the pipeline goes on."
dredge backfill pipeline.yaml
test "$(dredge sql 'SELECT count(*) AS n, sum(spent) AS spent FROM gold' --format csv | tail -n 1)" = 2,48
