"""The files in config/batches finish with nobody to answer a permission request."""

import json
import re
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import IDENTITY, Repository, commit_files

EXAMPLES = Path(__file__).parents[2] / "config/batches"
# The agent's run of `make test` is also its change to the repository.
MAKEFILE = "test:\n\t@touch tested; echo tests-passed\n"


@pytest.fixture
def repository(home):
    repository = Repository(home.work)
    commit_files(home.work, {"Makefile": MAKEFILE})
    return repository


@pytest.fixture
def run_example(prepare_agent, home, repository):
    """A function that runs an example with `directives` as its prompts, and returns its tasks."""
    env = prepare_agent("claude").env | prepare_agent("codex").env | IDENTITY

    def run_example(name, *directives):
        prompts = (f"prompt = {json.dumps(directive)}" for directive in directives)
        pattern = r'(?ms)^prompt = (""".*?"""|".*?")'
        path = home.root / name
        path.write_text(re.sub(pattern, lambda _: next(prompts), (EXAMPLES / name).read_text()))
        return home.json("batch", path, *(f"--env={key}={value}" for key, value in env.items()))

    return run_example


def test_overnight_agents_run_the_tests(run_example):
    tasks = run_example("overnight.toml", *["RUN make test"] * 3)
    assert all("tests-passed" in task["text"] for task in tasks)
    assert [task["attempt_count"] for task in tasks] == [1, 1, 1]


def test_review_continues_after_a_denied_command(run_example):
    *_, fix = run_example("review.toml", "RUN make test", "SAY Good.", "RUN touch forbidden")
    assert "touch forbidden" in " ".join(fix["denied"])


def test_pipeline_merges_the_reviewed_work(run_example, repository, model):
    plan, _, review, merge = run_example(
        "pipeline.toml", "SAY Use backoff.", "RUN make test", "RUN ls tested", "WRITE reviewed"
    )
    assert plan["text"] == "Use backoff."
    assert "No such file" not in review["text"]
    assert merge["merged_commit"] == repository.git("rev-parse", "main")
    assert {"tested", "reviewed"} <= set(repository.git("ls-files").split())
