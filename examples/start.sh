# Read by each run.sh: moves to a temporary copy of the example's folder, and stops at the first failure.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -R "$(dirname "$0")/." "$work"
cd "$work"
export DREDGE_WAREHOUSE=lake
