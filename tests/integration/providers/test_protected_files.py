"""Which edits would later run commands or grant permissions."""

import os
import subprocess

import pytest

from corral.actors.session.io.protected_files import find_protected_paths
from corral.protocol.config.settings_paths import is_agent_settings_path
from corral.protocol.storage.home import Home


def run_git(directory, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    path = tmp_path / ".claude/worktrees/project"
    path.mkdir(parents=True)
    run_git(path, "init")
    return path


@pytest.fixture
def select_protected(tmp_path):
    """The paths that are protected for an agent in `cwd`, whose HOME is `tmp_path`."""
    environ = {"HOME": str(tmp_path), "CODEX_HOME": str(tmp_path / "agent-home"), "ENV": "test"}
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=environ) as agent:

        def select_paths(cwd, *names):
            paths = {str(cwd / name): os.path.realpath(cwd / name) for name in names}
            protected_paths = find_protected_paths(
                paths, str(cwd), Home(tmp_path / "data"), agent.pid
            )
            return [name for name in names if paths[str(cwd / name)] in protected_paths]

        yield select_paths


def test_names_are_protected_case_insensitively(repository, select_protected):
    protected = [".Git/config", ".HUSKY/pre-commit", "a/.envrc", ".vscode/tasks.json", ".npmrc"]
    protected += [".github/Workflows/ci.yml", ".github", "Lefthook.yml", ".cursor/hooks.json"]
    protected += [".pre-commit-config.yaml", ".zshrc", "corral.toml", "bare/HEAD"]
    ordinary = ["src/hooks/use.js", ".github/README.md", ".gitignore", "config.toml", "Makefile"]
    ordinary += ["package.json", "test/a.py"]
    assert select_protected(repository, *protected, *ordinary) == protected


def test_settings_directories_are_protected_anywhere(tmp_path, select_protected):
    protected = ["data/config.toml", "data/state/x", "data", "agent-home/config.toml"]
    assert select_protected(tmp_path, *protected, "data/worktrees/w/a.py") == protected


def test_hooks_path_is_protected_in_linked_worktree(tmp_path, repository, select_protected):
    run_git(repository, "commit", "--allow-empty", "-m", "first")
    run_git(repository, "worktree", "add", tmp_path / "linked")
    run_git(repository, "config", "core.hooksPath", "tools/hooks")
    names = ("tools/hooks/pre-push", "Tools/HOOKS/x", "tools/hooks2", "tools/a.py")
    for cwd in (repository, tmp_path / "linked"):
        assert select_protected(cwd, *names) == list(names[:2])
    assert select_protected(tmp_path, "linked/tools/hooks/x", "linked/a") == [
        "linked/tools/hooks/x"
    ]


def test_git_includes_are_protected_even_if_absent(tmp_path, repository, select_protected):
    run_git(repository, "config", "includeIf.onbranch:other.path", "../shared.cfg")
    (repository / "shared.cfg").write_text("[include]\npath = nested.cfg\npath = shared.cfg.d\n")
    (tmp_path / ".gitconfig").write_text("[core]\nhooksPath = ~/.claude/worktrees/project/h\n")
    protected = ["shared.cfg", "nested.cfg", "h/pre-commit"]
    assert select_protected(repository, *protected, "other.cfg") == protected


def test_link_targets_are_protected(tmp_path, repository, select_protected):
    (repository / ".git/hooks").mkdir(exist_ok=True)
    (repository / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    (repository / ".envrc").symlink_to("env.sh")
    (repository / "alias").symlink_to(".git")
    (repository / "hard").hardlink_to(repository / ".git/config")
    (tmp_path / ".bashrc").symlink_to(repository / "dotfiles/bashrc")
    protected = ["scripts/check", "env.sh", "alias/config", "hard", "dotfiles/bashrc"]
    assert select_protected(repository, *protected, "scripts/other") == protected


def test_every_edit_is_protected_if_git_config_is_invalid(repository, select_protected):
    (repository / ".git/config").write_text("[broken")
    assert select_protected(repository, "a.py") == ["a.py"]


def test_agent_settings_paths():
    assert all(map(is_agent_settings_path, ["a/.Qwen/settings.json", ".github/hooks/a", ".github"]))
    assert not any(map(is_agent_settings_path, [".github/workflows/ci.yml", "claude.py"]))
