"""The commit message and the pull request's text, from a WorkSummary."""

import re
import textwrap

from corral.protocol.hub.scopes import get_scope
from corral.protocol.storage.records import MAX_EXCERPT_CHARS, WorkSummary

KEY_TRAILER = "Corral-Key"
MAX_SUBJECT_CHARS = 72
_DEFAULT_SUBJECT = "Commit the changes in the worktree"
# git refuses NUL, and prints the others. The last is the BOM of a prompt from a file.
_CONTROL_CHARACTER = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]"


def build_subject(work: WorkSummary) -> str:
    first_line = _remove_control_characters(work.prompt).strip().partition("\n")[0]
    subject = _join_lines(work.title or "") or _join_lines(first_line)
    if work.title and first_line and work.key.partition("#")[0].endswith(f"/{work.title}"):
        subject += f": {_join_lines(first_line)}"  # a batch task's id says too little
    if len(subject) > MAX_SUBJECT_CHARS:
        return textwrap.wrap(subject, MAX_SUBJECT_CHARS - 3)[0] + "..."
    return subject or _DEFAULT_SUBJECT


def build_commit_message(work: WorkSummary) -> str:
    answer = _remove_control_characters(work.answer).strip()
    return "\n\n".join(filter(None, (build_subject(work), answer, _build_trailer(work)))) + "\n"


def build_pull_request_body(work: WorkSummary) -> str:
    check_heading = "Check (passed)" if work.has_check_passed else "Check (the task has failed)"
    sections = (("Task", work.prompt), ("Answer", work.answer), (check_heading, work.check))
    parts = [f"## {heading}\n\n{_quote_text(text)}" for heading, text in sections if text]
    if not work.check:
        parts.append("The task had no check.")
    if work.cost_usd is not None:
        parts.append(f"Cost: ${work.cost_usd:.2f}")
    return "\n\n".join((*parts, _quote_text(_build_trailer(work)))) + "\n"


def _build_trailer(work: WorkSummary) -> str:
    return f"{KEY_TRAILER}: {_join_lines(work.key.removeprefix(get_scope(work.key)))}"


def _join_lines(text: str) -> str:
    return " ".join(_remove_control_characters(text).split())


def _quote_text(text: str) -> str:
    """In a code block, `@name` notifies nobody, and `closes #1` closes nothing."""
    text = _remove_control_characters(text[:MAX_EXCERPT_CHARS]).strip()
    delimiter = "`" + max(("``", *re.findall("`+", text)), key=len)
    return f"{delimiter}\n{text}\n{delimiter}"


def _remove_control_characters(text: str) -> str:
    return re.sub(_CONTROL_CHARACTER, "", text)
