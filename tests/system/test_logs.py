"""What a job command writes to standard error."""

import json
from datetime import datetime

SCRIPT = "CREATE TABLE t PARTITIONED BY (p) AS SELECT id, id % 2 AS p FROM range(10); UPDATE t SET id = id + 1"


def test_json_logs_name_the_job_and_its_tasks(dredge):
    ended = dredge.sql(SCRIPT, "--job-id", "nightly", "--log-format", "json")
    lines = [json.loads(line) for line in ended.stderr.splitlines()]
    assert all(line["job_id"] == "nightly" and line["level"] == "info" and datetime.fromisoformat(line["time"]) for line in lines)
    update = [line for line in lines if line["statement"] == 2]
    assert sorted(line["task_id"] for line in update if line["message"] == "task done") == list(range(ended.row["tasks"]))
    assert update[-1].items() >= {"message": "statement done", "version": 1, "rows": 10, "table": ended.row["table"]}.items()


def test_an_error_is_one_json_line_with_its_exit_code(dredge):
    (line,) = dredge.using(DREDGE_LOG_FORMAT="json").sql("SELECT\nFROM (", "--job-id", "nightly", code=2).stderr.splitlines()
    assert json.loads(line).items() >= {"level": "error", "job_id": "nightly", "exit_code": 2}.items()


def test_a_mistake_in_the_arguments_is_a_json_line_too(dredge):
    for ended in [dredge.run("optimize", "--log-format", "json", code=2), dredge.using(DREDGE_LOG_FORMAT="json").run("optimize", code=2)]:
        line = json.loads(ended.stderr)
        assert (line["level"], line["exit_code"]) == ("error", 2) and "<TABLE>" in line["message"]


def test_text_logs_are_quiet_until_asked(dredge):
    assert dredge.sql(SCRIPT).stderr == ""
    lines = dredge.sql("DELETE FROM t WHERE id = 3", "--job-id", "nightly", "--log-level", "debug").stderr.splitlines()
    assert [line.split(" job_id=nightly ")[0] for line in lines] == ["statement started", "task started", "task done", "statement done"]
