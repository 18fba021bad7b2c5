"""delta-rs as one of many racing writers: `delta_rs_writer.py TABLE LAST_VERSION WRITER`.

It starts on a line of standard input, and in the end prints the rows that it was told are committed.
"""

import itertools
import json
import random
import sys

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import CommitFailedError


def main(url, last_version, writer):
    counts, keys, chance = {}, itertools.count(writer * 1_000_000), random.Random(writer)
    print("ready", flush=True)
    input()
    while (table := DeltaTable(url)).version() < last_version:
        kind = chance.choice(["append", "merge", "optimize"]) if counts else "append"
        changes = {} if kind == "optimize" else {next(keys): 0} | ({chance.choice(list(counts)): 1} if kind == "merge" else {})
        rows = pa.table({"id": list(changes), "n": list(changes.values())})
        try:
            if kind == "append":
                write_deltalake(table, rows, mode="append")
            elif kind == "merge":
                merge = table.merge(rows, "t.id = s.id", source_alias="s", target_alias="t")
                merge.when_matched_update({"n": "t.n + s.n"}).when_not_matched_insert_all().execute()
            else:
                table.optimize.compact()
        except CommitFailedError:
            continue
        counts |= {key: counts.get(key, 0) + n for key, n in changes.items()}
    print(json.dumps(list(counts.items())))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
