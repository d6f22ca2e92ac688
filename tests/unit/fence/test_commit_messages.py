"""Text from users and agents in commit messages and pull requests."""

import pytest

from corral.actors.fence.commit_messages import (
    MAX_SUBJECT_CHARS,
    build_commit_message,
    build_pull_request_body,
    build_subject,
)
from corral.protocol.storage.records import MAX_EXCERPT_CHARS, WorkSummary


@pytest.mark.parametrize(
    ("title", "prompt", "expected"),
    [
        ("Fix\nthe  parser", "prompt", "Fix the parser"),
        (None, "\ufeff\r\n\r\n  Fix it\r\nDetails", "Fix it"),
        (" ", "Fix it", "Fix it"),
        (None, "", "Commit the changes in the worktree"),
        (None, "word " * 40, "word " * 13 + "word..."),
        (None, "x" * 200, "x" * (MAX_SUBJECT_CHARS - 3) + "..."),
    ],
)
def test_subject_is_one_short_line(title, prompt, expected):
    assert build_subject(WorkSummary("key", title, prompt)) == expected


def test_message_has_no_control_characters_and_ends_with_the_unscoped_key():
    work = WorkSummary("hub:0123456789ab:a\nb", "Title", answer="one\0\r\n\x1btwo\n")
    assert build_commit_message(work) == "Title\n\none\ntwo\n\nCorral-Key: a b\n"


def test_pull_request_quotes_text_that_has_code_blocks():
    work = WorkSummary("key", None, "Ask @team", "```\ncloses #1\n```", "make", True, 0.1234)
    assert build_pull_request_body(work) == (
        "## Task\n\n```\nAsk @team\n```\n\n"
        "## Answer\n\n````\n```\ncloses #1\n```\n````\n\n"
        "## Check (passed)\n\n```\nmake\n```\n\n"
        "Cost: $0.12\n\n```\nCorral-Key: key\n```\n"
    )


@pytest.mark.parametrize("character", ["`", "\U0001f600"])
def test_pull_request_body_is_within_githubs_limit(character):
    text = character * MAX_EXCERPT_CHARS
    work = WorkSummary(character * 512, None, text, text, text * 30)
    assert len(build_pull_request_body(work).encode()) < 60_000


@pytest.mark.parametrize("key", ["nightly/links", "nightly/links#2"])
def test_subject_of_a_batch_task_has_its_id_and_prompt(key):
    assert build_subject(WorkSummary(key, "links", "Fix them.\nAll.")) == "links: Fix them."
    assert build_subject(WorkSummary(key, "Fix links", "Fix them.")) == "Fix links"
