"""A batch of typed objects is validated and submitted as the same file would be."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time

from corral import Batch, CorralError, Task
from corral.client.batch.definition import ObjectSource
from corral.client.batch.file import load_batch
from corral.client.batch.submission import build_submission
from corral.client.batch.toml_source import BatchSource
from corral.protocol.storage.home import Home

DEFAULTS = {"provider": "demo"}
FILE = """
key = "k"
jobs = 2
timeout = "1h"
[defaults]
provider = "demo"
[[task]]
id = "a"
prompt = "one"
cwd = "sub"
schema = { type = "object" }
env = { A = "1" }
[[task]]
id = "b"
prompt = "two"
after = ["a"]
"""


def load_objects(*tasks, **options):
    return load_batch(ObjectSource(Batch(tasks, defaults=DEFAULTS, **options)), Home(), {})


def test_objects_and_file_give_same_submission(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("b.toml").write_text(FILE)
    from_objects = load_objects(
        Task("a", "one", cwd=Path("sub"), schema={"type": "object"}, env={"A": "1"}, model=None),
        Task("b", "two", after=("a",)),
        key="k",
        jobs=2,
        timeout=timedelta(hours=1),
    )
    from_file = load_batch(BatchSource("b.toml"), Home(), {})
    assert build_submission(from_objects, False) == build_submission(from_file, False)


@pytest.mark.parametrize(
    ("tasks", "expected_message"),
    [
        ([Task("a", "hi", verfy="x")], "task 'a': There is no option 'verfy'. Did you mean"),
        ([Task("a", "hi", timeout="soon")], "task 'a': Invalid timeout"),
        ([Task("a", "hi", key="k")], "task 'a': 'key' cannot be set"),
        ([Task("a")], "task 'a': Invalid prompt: it is missing"),
        ([Task("a", Path("prompt.md"))], "task 'a': Invalid prompt"),
        ([Task("a", "hi", after="b")], "task 'a': `after` names 'b', which is no task"),
        ([Task("a", "hi", after="a")], "task 'a': It waits for itself"),
        ([Task("a", "hi")] * 2, "task 'a': Task number 1 has this id too"),
        ([{"id": "a"}], "expected one or more `corral.Task` objects"),
        ([], "expected one or more `corral.Task` objects"),
    ],
)
def test_invalid_object_error_names_task_and_cause(tasks, expected_message):
    with pytest.raises(CorralError, match=re.escape(expected_message)):
        load_objects(*tasks)


def test_date_is_read_once_and_replaced_only_in_key_and_branch():
    task = Task("{date}", "{date} {0} {", branch="{date}/{x}", verify="echo {date}")
    with freeze_time("2031-05-04 23:59:59", auto_tick_seconds=1):
        batch = load_objects(task, key="{date}-{date}")
    (planned,) = build_submission(batch, False).request.tasks
    assert planned.run.key == "2031-05-04-2031-05-04/{date}"
    assert planned.run.worktree.branch == "2031-05-04/{x}"
    assert (planned.run.prompt, planned.run.verify) == ("{date} {0} {", "echo {date}")


def test_date_is_local():
    with freeze_time("2031-05-04 23:00", tz_offset=2):
        assert load_objects(Task("a", "hi"), key="{date}").key == "2031-05-05"


def test_equal_env_tables_are_sent_once_and_outside_the_request():
    values = ("secret-1", "secret-2", "secret-1")
    tasks = [Task(str(index), "hi", env={"A": value}) for index, value in enumerate(values)]
    submission = build_submission(load_objects(*tasks, Task("plain", "hi")), False)
    assert [task.environment_index for task in submission.request.tasks] == [0, 1, 0, None]
    assert [env.environ for env in submission.task_environments] == [b"A=secret-1", b"A=secret-2"]
    assert "secret" not in repr(submission.request)
