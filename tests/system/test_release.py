"""The archive that `scripts/release` packs."""

import subprocess
from dataclasses import replace
from pathlib import Path

from harness.table import LocalTable


def test_the_archives_binary_runs_the_demo_outside_the_checkout(dredge, tmp_path):
    archive = Path(subprocess.check_output([Path(__file__).parents[2] / "scripts" / "release", tmp_path], text=True).strip())
    subprocess.run(["sha256sum", "--check", f"{archive}.sha256"], cwd=tmp_path, check=True)
    subprocess.run(["tar", "--extract", "--file", archive], cwd=tmp_path, check=True)
    folder = tmp_path / archive.name.removesuffix(".tar.gz")
    assert all((folder / name).stat().st_size for name in ["LICENSE", "docs/commands.md", "deploy/compose.yaml", "completions/_dredge"])
    replace(dredge, binary=folder / "dredge").run("demo")
    assert LocalTable(dredge.home / "dredge-demo" / "silver").info(2)["operation"] == "OPTIMIZE"
