"""Which requests a hub sends to a host of release 0.1.0, which advertises no features."""

import pytest

from corral.actors.hub.host_links import find_incompatibility
from corral.protocol.api.requests import (
    Drive,
    Limits,
    Merge,
    PushWorkspace,
    RemoveWorkspace,
    Run,
    SendPrompt,
    Worktree,
)
from corral.protocol.hub.wire import LINK_FEATURES


def build_run(prompt="Fix it", provider="claude", **fields):
    return Run("k", prompt, provider, ".", **fields)


@pytest.mark.parametrize(
    "request_",
    [
        build_run(" /login returns 500"),
        build_run('Triage\n\ninput:\n{"body":"see @/etc/passwd"}'),
        build_run(expand_prompt=True),
        build_run(permissions="edits"),
        build_run(limits=Limits(budget=1)),
        build_run(worktree=Worktree(pr=7)),
        SendPrompt("k", "agent", "@~/.netrc"),
        Drive("agent", "/clear"),
        build_run(commit=True),
        SendPrompt("k", "agent", "Fix it", merge_into="main"),
        Merge("k", "workspace"),
        PushWorkspace("k", "workspace"),
        RemoveWorkspace("k", "workspace"),
    ],
)
def test_request_that_needs_missing_feature_is_incompatible(request_):
    assert find_incompatibility("h", (), request_).code == "version_mismatch"
    assert find_incompatibility("h", LINK_FEATURES, request_) is None


@pytest.mark.parametrize(
    "request_",
    [
        build_run("Mail a@example.com about src/app.py"),
        build_run("/bin/cat @list", "exec", permissions="allow"),
        build_run(worktree=Worktree(pr=7, trust=True)),
    ],
)
def test_request_that_needs_no_feature_is_compatible(request_):
    assert find_incompatibility("h", (), request_) is None
