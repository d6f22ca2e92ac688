"""The encoding of job requests and results."""

import pytest

from corral.actors.workspace.jobs import interface
from corral.actors.workspace.runner import make_job_report
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.keepers import TreeExited


def report_output(truncated_line=b"", **texts):
    lines = "".join(f"{key} {text.encode().hex()}\n" for key, text in texts.items())
    return make_job_report(lines.encode() + truncated_line, TreeExited("process", "empty"))


def test_version_1_output_of_create_is_decoded():
    fields = {"git_dir": "/r/.git", "project": "/r", "branch": "b", "base": "0" * 40, "cwd": "/w"}
    fields |= {"setup": "make\n", "teardown": ""}
    report = report_output(**fields, note="A note.", over="")
    assert (report.is_complete, report.error, report.status.notes) == (True, None, ("A note.",))
    assert vars(interface.CreateResult.decode(report.outputs)) == fields


def test_version_1_output_of_failed_job_is_decoded():
    report = report_output(untouched="", code="project_not_found", message="Gone.", over="")
    assert report.error == ErrorInfo("project_not_found", "Gone.")
    assert report.status.is_unchanged


def test_killed_job_fails_and_keeps_its_complete_lines():
    report = report_output(git_dir="/r/.git", truncated_line=b"over ")
    assert (report.is_complete, report.error.code) == (False, "workspace_failed")
    assert interface.CreateResult.decode(report.outputs).git_dir == "/r/.git"


@pytest.mark.parametrize(
    "expected",
    [
        interface.CreateWorktree(source="a=b\n", root="", branch="é", pull_request=7),
        interface.CollectGarbage(older_than_s=0.0, dry_run=False, force=True),
        interface.MeasureResult(agent_ids=("a b", "c"), ages_s=(0.0, 1.5), sizes=(0, 1)),
    ],
)
def test_decode_inverts_encode(expected):
    texts_by_key = {}
    for key, text in expected.encode():
        texts_by_key.setdefault(key, []).append(text)
    actual = type(expected).decode(texts_by_key)
    assert {name: getattr(actual, name) for name in vars(expected)} == vars(expected)


def test_request_fields_have_decoders_and_differ_from_path_fields():
    """A request and JobPaths share one argument list."""
    for request_type in interface.JobRequest.__args__:
        names = request_type.__annotations__.keys()
        assert names.isdisjoint(interface.JobPaths.__annotations__)
        assert vars(request_type.decode({name: ["1"] for name in names})).keys() == names
