"""A table as its storage holds it, seen without dredge: its files, its log, and its rows by delta-rs."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from harness.servers import BUCKET


class Table:
    """Subclasses give `url`, `options`, `files`, `read` and `delete`. Names are relative to the table."""

    def versions(self):
        return sorted(int(name[11:31]) for name in self.files() if re.fullmatch(r"_delta_log/\d{20}\.json", name))

    def version(self):
        return self.versions()[-1]

    def actions(self, version, kind):
        lines = self.read(f"_delta_log/{version:020}.json").splitlines()
        return [action[kind] for action in map(json.loads, lines) if kind in action]

    def info(self, version):
        return self.actions(version, "commitInfo")[0]

    def journal(self):
        return [name for name in self.files() if name.startswith("_dredge/")]

    def uncommitted(self):
        """The files outside the log and the journal that no commit names."""
        named = {unquote(add["path"]) for version in self.versions() for add in self.actions(version, "add")}
        return [name for name in self.files() if not name.startswith(("_delta_log/", "_dredge/")) and name not in named]

    def has_finished_task(self, job_id, statement=1):
        records = [name for name in self.files(f"_dredge/jobs/{job_id}/{statement}") if re.search(r"/\d+\.json$", name)]
        return any(b'"outcomes"' in self.read(name) for name in records)

    def open(self, version=None):
        return DeltaTable(self.url, version=version, storage_options=self.options)

    def rows(self, columns="*", version=None):
        return pa.table(QueryBuilder().register("t", self.open(version)).execute(f"SELECT {columns} FROM t").read_all())


class LocalTable(Table):
    options = None

    def __init__(self, path):
        self.path, self.url = Path(path), str(path)

    def files(self, folder=""):
        paths = (Path(parent, name) for parent, _, names in os.walk(self.path / folder) for name in names)
        return sorted(str(path.relative_to(self.path)) for path in paths)

    def read(self, name):
        return (self.path / name).read_bytes()

    def delete(self, name):
        (self.path / name).unlink()


class S3Table(Table):
    def __init__(self, store, prefix):
        self.client, self.prefix, self.url = store.client, f"{prefix}/", f"s3://{BUCKET}/{prefix}"
        self.options = store.variables

    def files(self, folder=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=self.prefix + folder)
        return sorted(item["Key"].removeprefix(self.prefix) for page in pages for item in page.get("Contents", []))

    def read(self, name):
        return self.client.get_object(Bucket=BUCKET, Key=self.prefix + name)["Body"].read()

    def delete(self, name):
        self.client.delete_object(Bucket=BUCKET, Key=self.prefix + name)

    def upload(self, local):
        for name in local.files():
            self.client.put_object(Bucket=BUCKET, Key=self.prefix + name, Body=local.read(name))
