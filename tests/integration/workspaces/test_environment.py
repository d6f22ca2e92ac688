"""Commands neither inherit the caller's repository, nor run the code of the caller's checkout."""

import json
import os
import subprocess
import sys

import pytest

from corral.actors.keeper.worktree_paths import find_worktree
from tests.integration.workspaces.repository import commit_files, run_git, write_files

PRINT_ENVIRONMENT = (sys.executable, "-Ic", "import json, os; print(json.dumps(dict(os.environ)))")
SETUPTOOLS_FINDER = """
import importlib.util, sys
MAPPING: dict[str, str] = {'package': '%s/src/package'}
class Finder:
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py')
sys.meta_path.append(Finder)
"""


def run_exec(home, options, argv, env):
    return home.cli("exec", "--json", *options, "--", *argv, env=env).json


def write_program(path, text):
    write_files(path.parent, {path.name: text})
    path.chmod(0o755)


@pytest.fixture
def worktree_root(repo, tmp_path):
    root = tmp_path.resolve() / "worktrees/id"
    run_git(repo.path, "worktree", "add", "--detach", root)
    return root


def test_git_variables_are_inherited_only_if_explicit(home, repo):
    names = set(run_git(repo.path, "rev-parse", "--local-env-vars").split())
    names -= {"GIT_CONFIG_PARAMETERS", "GIT_CONFIG_COUNT"}
    env = dict.fromkeys(names, "inherited") | {"GIT_EDITOR": "inherited"}
    options = ("--env", "GIT_WORK_TREE=explicit", "--verify", 'test -z "$GIT_DIR"')
    operation = run_exec(home, options, PRINT_ENVIRONMENT, env)
    assert operation["result"] == "succeeded"
    environ = operation["output"]
    assert {name: environ[name] for name in env if name in environ} == {
        "GIT_WORK_TREE": "explicit",
        "GIT_EDITOR": "inherited",
    }


def test_paths_are_mapped_in_an_existing_workspace_unless_explicit(home, repo, creation):
    options = ("--workspace", "work", "--env", f"EXPLICIT={repo.path}/src")
    env = {"NODE_PATH": f"{repo.path}/node_modules:/opt"}
    environ = run_exec(home, options, PRINT_ENVIRONMENT, env)["output"]
    assert environ["NODE_PATH"] == f"{creation.cwd}/node_modules:/opt"
    assert environ["EXPLICIT"] == f"{repo.path}/src"


@pytest.mark.parametrize(
    "template",
    [
        "{mapped}",
        "{mapped}/a b/:/usr/bin::{mapped}/bin",
        "-I{mapped}/include --require {mapped}/hook.js --file={mapped}/x",
        "file://{mapped}/a,sqlite:///{mapped}/b",
        "{checkout}-copy/bin:{checkout} copy:/other{checkout}:{checkout}/../other:{checkout}/.git",
        "https:/{checkout}",
    ],
)
def test_only_paths_inside_the_checkout_are_mapped(repo, worktree_root, template):
    environ = {b"VALUE": template.format(mapped=repo.path, checkout=repo.path).encode()}
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"VALUE"].decode() == template.format(mapped=worktree_root, checkout=repo.path)


def test_other_worktrees_and_symbolic_links_are_mapped(repo, worktree_root, tmp_path):
    run_git(repo.path, "worktree", "add", "--detach", tmp_path / "linked")
    (tmp_path / "symlink").symlink_to(repo.path / "src")
    environ = {b"VALUE": f"{tmp_path}/linked/bin:{tmp_path}/symlink".encode()}
    environ[b"CODEX_HOME"] = codex_home = bytes(repo.path / ".codex")
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"VALUE"].decode() == f"{worktree_root}/bin:{worktree_root}/src"
    assert environ[b"CODEX_HOME"] == codex_home


def test_untracked_tools_in_a_home_repository_stay_on_path(repo, worktree_root, monkeypatch):
    monkeypatch.setenv("HOME", str(repo.path))
    (worktree_root / "bin").mkdir()
    environ = {b"PATH": f"{repo.path}/bin:{repo.path}/.cargo/bin".encode()}
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"PATH"].decode() == f"{worktree_root}/bin:{repo.path}/.cargo/bin"


def test_untrusted_worktree_is_not_named_by_any_variable(repo, worktree_root):
    environ = {
        b"PATH": f"{repo.path}/node_modules/.bin:/usr/bin".encode(),
        b"NODE_OPTIONS": f"--require {repo.path}/hook.js".encode(),
    }
    worktree = find_worktree(str(worktree_root), str(worktree_root.parent))
    worktree.drop_from_environment(environ, set())
    assert environ == {b"PATH": b"/usr/bin"}


@pytest.mark.parametrize("install", ["path_file", "import_hook"])
def test_verify_imports_the_worktree_through_an_outside_venv(home, repo, tmp_path, install):
    commit_files(repo.path, {"src/package/__init__.py": "VALUE = 1\n"})
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    files = {"package.pth": f"{repo.path}/src\n"}
    if install == "import_hook":
        files = {"package.pth": "import __editable___package_finder\n"}
        files["__editable___package_finder.py"] = SETUPTOOLS_FINDER % repo.path
    write_files(next(venv.glob("lib/*/site-packages")), files)
    env = {"PATH": f"{venv}/bin:{os.environ['PATH']}"}
    options = ("--worktree", "--verify", "python -c 'import package; exit(package.VALUE)'")
    argv = ("sh", "-c", "echo VALUE = 7 > src/package/__init__.py")
    assert run_exec(home, options, argv, env)["exit_code"] == 7


@pytest.mark.parametrize(
    ("interpreter", "site_packages"),
    [
        ("shims/python", "versions/3.15.0/lib/python3.15/site-packages"),
        ("shims/python3", "installs/python/3.15.0/lib/python3.15/site-packages"),
        ("bin/python3", "local/lib/python3.15/dist-packages"),
        ("bin/python3", "local/lib64/python3.15/site-packages"),
        ("bin/python3", "../worktrees/id/.venv/lib/python3.15/site-packages"),
    ],
)
def test_editable_install_is_found(repo, worktree_root, tmp_path, interpreter, site_packages):
    program = tmp_path / "prefix" / interpreter
    write_program(program, "")
    write_files(tmp_path / "prefix", {f"{site_packages}/package.pth": f"{repo.path}/src\n"})
    environ = {b"PATH": bytes(program.parent)}
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"PYTHONPATH"] == bytes(worktree_root / "src")


def test_verify_runs_the_worktree_through_a_linked_program(home, repo, tmp_path):
    write_program(repo.path / "dist/cli", "#!/bin/sh\nexit 0\n")
    prefix = tmp_path / "prefix"  # as `npm link` leaves it
    (prefix / "lib/node_modules").mkdir(parents=True)
    (prefix / "lib/node_modules/package").symlink_to(repo.path)
    (prefix / "bin").mkdir()
    (prefix / "bin/cli").symlink_to("../lib/node_modules/package/dist/cli")
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
    not_built = run_exec(home, ("--branch", "work", "--verify", "cli"), ("true",), env)
    assert not_built["exit_code"] == 127
    home.json("workspace", "archive", "work")
    build = "mkdir dist; printf '#!/bin/sh\\nexit $1' > dist/cli; chmod +x dist/cli"
    options = ("--workspace", "work", "--verify", "cli 7")
    assert run_exec(home, options, ("sh", "-c", build), env)["exit_code"] == 7


def test_own_links_and_unreadable_directories_get_no_shims(repo, worktree_root, tmp_path):
    (worktree_root / "bin").mkdir()
    (worktree_root / "bin/tool").symlink_to(repo.path / "tools/tool")
    (tmp_path / "loop").symlink_to("loop")
    path = f"{worktree_root}/bin:{tmp_path}/loop:{tmp_path}/missing::relative".encode()
    environ = {b"PATH": path}
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"PATH"] == path


def test_shims_of_the_callers_worktree_are_dropped(repo, worktree_root):
    environ = {b"PATH": bytes(repo.path / ".git/worktrees/other/corral-shims/0") + b":/usr/bin"}
    find_worktree(str(worktree_root), str(worktree_root.parent)).map_environment(environ, set())
    assert environ[b"PATH"] == b"/usr/bin"


def test_agent_and_its_interpreter_are_found_in_the_checkout(home, repo):
    directory = repo.path / "node_modules/.bin"
    write_program(directory / "interpreter", '#!/bin/sh\nexec /bin/sh "$@"\n')
    write_program(directory / "agent", '#!/usr/bin/env interpreter\necho "$PATH"\n')
    home.configure({"providers.local.kind": "command", "providers.local.command": ["agent"]})
    env = {"PATH": f"{directory}:{os.environ['PATH']}"}
    operation = home.json("run", "-p", "local", "--worktree", "prompt", env=env)
    assert operation["text"].strip() == f"{operation['cwd']}/node_modules/.bin:{os.environ['PATH']}"


def test_verify_of_a_later_send_is_mapped(home, repo, scripted):
    created = home.json("create", "-p", "scripted", "--worktree")
    verify = f'test "$PYTHONPATH" = {json.dumps(created["cwd"])}/src'
    env = {"PYTHONPATH": f"{repo.path}/src"}
    operation = home.json("send", created["agent_id"], "say done", "--verify", verify, env=env)
    assert operation["result"] == "succeeded"
