"""The manual: its examples run, its links lead somewhere, and the tests that it cites exist."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness.binary import PATIENCE_SECONDS
from harness.servers import minio, tool

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def script(page):
    """A page's `sh` fences make one script."""
    return "".join(re.findall(r"^```sh\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))


def prose(path):
    return re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The examples have the bucket `lake` to themselves."""
    with minio(tmp_path_factory.mktemp("minio")) as store:
        yield store


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)])
def test_the_examples_run(dredge, s3, page, tmp_path):
    for folder in ["examples", "deploy"]:
        shutil.copytree(ROOT / folder, dredge.home / folder)
    (tmp_path / "dredge").symlink_to(dredge.binary)
    variables = {"HOME": dredge.home, "PATH": f"{tmp_path}:{tool('python/bin')}:{tool('kubernetes/bin')}:{os.environ['PATH']}"}
    with open(tmp_path / "log", "w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        shell = subprocess.Popen(
            ["bash", "-euxo", "pipefail", "-c", script(page)], cwd=dredge.home, env=variables | s3.variables, process_group=0, **streams
        )
    try:
        assert shell.wait(PATIENCE_SECONDS) == 0, (tmp_path / "log").read_text()[-3000:]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


def anchors(path):
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-").lower() for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(ROOT / page))
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", without_code):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []


def test_each_promise_names_a_test_that_exists():
    rows = re.findall(r"^\| \*\*.*", (ROOT / "docs" / "promises.md").read_text(), re.MULTILINE)
    assert rows
    for row in rows:
        cited = re.findall(r"`(tests/\S+)::(\w+)`", row)
        assert cited and all(re.search(rf"(fn|def) {name}\(", (ROOT / file).read_text()) for file, name in cited), row
