"""What a task of a batch takes from the results of earlier tasks: `input_from` and `base_from`."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import MAX_PROMPT_CHARS, PlannedTask, Run, Worktree
from corral.protocol.api.results import Operation
from corral.protocol.api.validation import make_request_error


def append_input(prompt: str, encoded_input: str) -> str:
    """The JSON comes last, on one line, so that nothing in it can imitate another part."""
    return f"{prompt}\n\ninput:\n{encoded_input}"


def complete_run(task: PlannedTask, sources: Mapping[str, Operation]) -> Run:
    """Complete `task.run` from the successful `sources`, by task id, or raise a CorralError.

    It reads only `output`, `text`, `workspace_id` and `host`, so a repeat is the same request.
    """
    run = task.run
    if task.input_from:
        run = replace(run, prompt=_build_prompt(run, task, sources))
    if task.base_from:
        source = sources[task.base_from]
        if source.host != task.host or not source.workspace_id:
            raise make_request_error(
                f"`base_from` names {task.base_from!r}, which has no worktree on this task's "
                "machine. Give both tasks the same `host`, and that one `worktree = true`."
            )
        worktree = replace(run.worktree or Worktree(), base_from=source.workspace_id)
        run = replace(run, worktree=worktree)
    return run


def _build_prompt(run: Run, task: PlannedTask, sources: Mapping[str, Operation]) -> str:
    if run.expand_prompt:
        raise make_request_error(
            "With `expand_prompt`, the agent would also expand mentions in `input_from`. Drop one."
        )
    answers = {task_id: _get_answer(sources[task_id]) for task_id in task.input_from}
    prompt = append_input(run.prompt, msgspec.json.encode(answers).decode())
    if len(prompt) > MAX_PROMPT_CHARS:
        raise CorralError(
            ErrorCode.LIMIT_EXCEEDED,
            f"With the answers of `input_from`, the prompt has more than {MAX_PROMPT_CHARS} "
            "characters. Name fewer tasks, or ask them for shorter answers.",
        )
    return prompt


def _get_answer(source: Operation) -> object:
    return source.text if source.output is None else source.output
