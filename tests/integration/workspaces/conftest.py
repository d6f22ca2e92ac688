import pytest

from tests.integration.workspaces.repository import IDENTITY, Gate, Repository


@pytest.fixture(autouse=True)
def _isolate_git_settings(monkeypatch):
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def repo(home):
    """A repository with one commit, in the directory where the test runs."""
    return Repository(home.work)


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def creation(repo, client):
    """The Operation that created a worktree of `repo`, on the branch `work`."""
    return client.workspace_create(branch="work").check()
