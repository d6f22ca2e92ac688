"""The commands and programs in the docs run, and their links resolve."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from corral.protocol.config.file import BUILT_IN_PROVIDERS
from tests.integration.workspaces.repository import IDENTITY, Repository, run_git

CHECKOUT = Path(__file__).parents[2]
README = CHECKOUT / "README.md"
PAGES = [README, *sorted(CHECKOUT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def project(home, monkeypatch):
    """A git repository, with the demo agent configured as `claude` and `codex`."""
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    for name in ("claude", "codex"):
        home.add_provider(name, BUILT_IN_PROVIDERS["demo"].command)
    (home.work / "test").write_text("#!/bin/sh\n")
    (home.work / "test").chmod(0o755)
    repository = Repository(home.work)
    repository.git("add", "test")
    repository.git("commit", "-qm", "Add a test")
    return repository


@pytest.mark.parametrize("page", ["README.md", "docs/traces.md"])
def test_documented_commands_succeed(page, home, project):
    lines = [
        line for block in extract_code_blocks(CHECKOUT / page, "sh") for line in block.splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("corral ")]
    assert len(commands) >= 5
    if page == "README.md":
        # The demo agent changes a file only for a `write-file` prompt.
        backlog = extract_code_blocks(README, "toml")[0]
        backlog = re.sub(r'id = "(\w+)"\nprompt = "', r"\g<0>write-file \1.md ", backlog)
        (home.work / "backlog.toml").write_text(backlog)
    else:
        home.json("run", "-p", "demo", "--key", "fix-42", "say hello")
    for _, *arguments in commands:
        result = home.cli(*arguments)
        assert result.code == 0, (arguments, result)
    if page == "README.md":
        merged_paths = project.git("ls-tree", "--name-only", "main").split()
        assert {"flaky.md", "links.md"} <= set(merged_paths)


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md", "docs/batch.md"])
def test_documented_programs_succeed(page, home, project):
    programs = extract_code_blocks(CHECKOUT / page, "python")
    assert programs
    for program in programs:
        environment = os.environ | {"CORRAL_HOME": str(home.path)}
        subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=90)


def test_walkthrough_ends_with_all_tasks_on_main(home, client):
    page, project_path = CHECKOUT / "docs/walkthrough.md", home.work / "handbook"
    environment = os.environ | IDENTITY | {"CORRAL_HOME": str(home.path)}

    def run_shell(script, directory):
        function = f'corral() {{ {shlex.join(home.command)} "$@"; }}'
        argv = ["sh", "-ec", f"{function}\n{script}"]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        result = subprocess.run(argv, cwd=directory, env=environment, check=False, **options)
        assert result.returncode == int("# exits 1" in script), result
        return result.stdout

    setup, *blocks, nightly = extract_code_blocks(page, "sh")
    run_shell(setup, home.work)
    (project_path / "nightly.toml").write_text(extract_code_blocks(page, "toml")[0])
    outputs = [(line, run_shell(line, project_path)) for line in "".join(blocks).splitlines()]

    first_log, last_log = (output for line, output in outputs if line.startswith("git log"))
    assert (len(first_log.splitlines()), len(last_log.splitlines())) == (2, 4)
    assert "faq.md:TODO" in (home.work / "monday.html").read_text()
    assert (project_path / "faq.md").read_text() == "Ask us.\n"
    assert run_git(project_path, "branch") == "* main"
    assert not [workspace for workspace in client.workspace_ls(all=True) if workspace.branch]

    submission = nightly.splitlines()[0]
    assert submission.replace("'", "") in (CHECKOUT / "config/corral-nightly.service").read_text()
    # A time zone in which it is noon, so that the date cannot change between the commands.
    environment["TZ"] = f"NOON{time.gmtime().tm_hour - 12:+}"
    for line in nightly.splitlines():
        run_shell(line, project_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), f"{path}#{anchor}"
