#!/bin/sh
# Loads two days of orders, takes in a late file, and reprocesses one day.
. "$(dirname "$0")/../start.sh"

dredge backfill pipeline.yaml --dry-run
dredge backfill pipeline.yaml

echo "A late file: bronze and silver append, and gold recomputes one group."
cp late/* landing/
dredge backfill pipeline.yaml

echo "One day again, in one commit for each table."
dredge backfill pipeline.yaml --where "day = '2030-03-02'"

dredge sql "SELECT id, amount, _failed_checks FROM silver_quarantine"
dredge sql "SELECT * FROM gold ORDER BY day, shop" --format csv | diff expected.csv -
