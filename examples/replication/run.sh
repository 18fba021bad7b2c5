#!/bin/sh
# Replicates a database table from its change log, and compares the copy with an export of the original.
. "$(dirname "$0")/../start.sh"

dredge backfill pipeline.yaml

echo "The next file repeats an event, and holds two late updates, one of them to a deleted row."
cp later/* changes/
dredge backfill pipeline.yaml

dredge sql "SELECT * FROM account_history ORDER BY id, __start_at"
dredge verify lake/accounts source.csv --key id
