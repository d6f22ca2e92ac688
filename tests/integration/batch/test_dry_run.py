"""`corral batch --dry-run`, and the errors in a pipeline that are found before it starts."""

import os

import pytest

from corral.actors.keeper.sandbox import bubblewrap
from tests.integration.workspaces.conftest import _isolate_git_settings, repo  # noqa: F401
from tests.support.namespaces import Namespace

pytestmark = pytest.mark.usefixtures("scripted", "repo")


def get_errors(batch, **options):
    result = batch.cli("--dry-run", **options)
    assert (result.code, result.stdout) == (2, ""), result
    return result.stderr.splitlines()[:-1]


def test_order_is_printed_and_nothing_is_stored(batch, home):
    batch.write(
        review={"prompt": "Review", "base_from": "implement", "merge_into": "main"},
        implement={"prompt": "Implement", "input_from": "plan", "branch": "feature"},
        plan="Plan",
        docs={"prompt": "Document", "base": "feature", "after": "implement"},
    )
    entries = [(entry["step"], entry["key"]) for entry in batch.json("--dry-run")]
    assert entries == [(1, "b/plan"), (2, "b/implement"), (3, "b/review"), (3, "b/docs")]
    row = " ".join(batch.cli("--dry-run").stdout.splitlines()[3].split())
    assert row == "3 review scripted implement a worktree from the work of implement main"
    assert [path.name for path in home.path.iterdir()] == ["config.toml"]


def test_all_errors_are_reported_together_with_their_lines(batch, home):
    home.add_provider("missing", ["no-such-agent"])
    tasks = {
        "There is no option 'verfy'": {"verfy": "true"},
        "no-such-agent is not on PATH": {"provider": "missing"},
        "'unheard-of' has no price": {"model": "unheard-of", "budget": 1},
        "--effort": {"provider": "plain", "effort": "high"},
        "'mian' is no commit": {"base": "mian"},
        "no local branch 'mian'": {"worktree": True, "merge_into": "mian"},
        "does not allow 'a..b'": {"branch": "a..b"},
        "commits only in a worktree": {"commit": True},
        "not in a git repository": {"worktree": True, "cwd": str(home.path)},
        "this home is no hub": {"host": "builder"},
    }
    home.configure({"providers.plain.kind": "command", "providers.plain.command": ["cat"]})
    batch.write(
        **{f"t{index}": {"prompt": "p"} | task for index, task in enumerate(tasks.values())}
    )
    errors = get_errors(batch)
    assert len(errors) == len(tasks), errors
    for index, (expected, error) in enumerate(zip(tasks, errors, strict=True)):
        assert expected in error and f"task 't{index}'" in error and "batch.toml:" in error


def test_missing_sandbox_is_reported(batch, home):
    batch.write(task={"prompt": "p", "sandbox": True})
    with Namespace(home) as namespace:
        for path in filter(os.path.exists, bubblewrap.PROGRAM_PATHS):
            namespace.run_shell('mount --bind /dev/null "$1"', path)
        [error] = get_errors(batch)
    assert "bubblewrap" in error


def test_error_in_defaults_is_reported_once(batch):
    batch.write(first="p", second="p")
    batch.path.write_text(batch.path.read_text().replace("[defaults]", '[defaults]\nbase = "mian"'))
    [error] = get_errors(batch)
    assert "batch.toml:4: [defaults]: 'mian' is no commit" in error


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"input_from": ["frist"]}, "`input_from` names 'frist', which is no task. Did you"),
        ({}, {"base_from": "frist"}, "`base_from` names 'frist', which is no task"),
        ({"input_from": "second"}, {"base_from": "first"}, "It waits for itself"),
        ({}, {"input_from": "first", "expand_prompt": True}, "expand mentions in `input_from`"),
        ({}, {"base_from": "first"}, "which has no worktree"),
        ({}, {"base_from": ["first", "second"]}, "Name one task"),
        ({"worktree": True, "archive": True}, {"base_from": "first"}, "archived by then"),
        ({"worktree": True}, {"base_from": "first", "base": "main"}, "where the work starts"),
        ({"worktree": True, "host": "h"}, {"base_from": "first"}, "on another machine"),
        ({"branch": "x"}, {"base_from": "first", "branch": "x"}, "continues on the branch"),
    ],
)
def test_invalid_pipeline_is_refused(batch, first, second, expected):
    batch.write(first={"prompt": "p"} | first, second={"prompt": "p"} | second)
    result = batch.cli()
    assert result.code == 2 and expected in result.stderr, result
