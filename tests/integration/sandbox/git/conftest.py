import pytest

from tests.integration.sandbox.git.scripts import USER_CONFIG
from tests.integration.workspaces.repository import Repository, write_files


@pytest.fixture(autouse=True)
def user_config(monkeypatch, tmp_path):
    write_files(tmp_path, {"gitconfig": USER_CONFIG})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    return tmp_path / "gitconfig"


@pytest.fixture
def repo(home):
    return Repository(home.work)
