"""The session's failures. Each message names the cause and the user's next step."""

from msgspec.structs import replace

from corral.actors.session.check_messages import BuiltInCheck
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.keepers import MAX_LINE_BYTES, TreeExited
from corral.protocol.process_failures import describe_exit
from corral.protocol.storage.records import Completion, make_failure

_AGENT_ERROR_CODES = (
    ErrorCode.AGENT_ERROR,
    ErrorCode.AGENT_EXITED,
    ErrorCode.AGENT_STALLED,
    ErrorCode.CANNOT_RESUME,
    ErrorCode.EMPTY_TURN,
    ErrorCode.LIMIT_EXCEEDED,
    ErrorCode.START_FAILED,
    ErrorCode.START_TIMEOUT,
)


def _make_unknown(cause: str) -> Completion:
    message = f"{cause} Check what the agent did, then `corral resolve` the key."
    return Completion(None, ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message))


PROCESS_LOST = _make_unknown("The agent and its keeper vanished, as in a reboot, after the prompt.")
STEER_UNKNOWN = _make_unknown("The prompt may have reached the agent.")
UNACCOUNTED = _make_unknown(
    "The agent's keeper was killed. The processes that could be found were ended, but without "
    "a cgroup nothing proves that those were all."
)
STILL_UNACCOUNTED = make_failure(
    ErrorCode.QUARANTINED,
    "The agent's keeper was killed earlier, and without a cgroup nothing proves that all its "
    "processes have exited. Run the commands that `corral doctor` lists, then retry.",
)
KEEPER_KILLED = make_failure(
    ErrorCode.KEEPER_LOST, "The agent's keeper was killed, so all its processes were ended."
)
REBOOTED = make_failure(
    ErrorCode.START_FAILED, "The machine restarted during the launch. Try again."
)
KEEPER_SIGNALED = make_failure(
    ErrorCode.AGENT_EXITED, "The agent's keeper received a stop signal from outside corral."
)
NO_SESSION = make_failure(
    ErrorCode.CANNOT_RESUME, "The id of the agent's conversation was lost. Create a new agent."
)
ONE_PROMPT_ONLY = make_failure(
    ErrorCode.CANNOT_RESUME,
    "This provider keeps no conversation, so it takes one prompt. Use `run`.",
)
WRAPPER_CHANGED = make_failure(
    ErrorCode.START_FAILED,
    "The wrapper's file changed while it started, so it got no prompt. Try again.",
)
EMPTY_TURN = make_failure(
    ErrorCode.EMPTY_TURN,
    "The agent ended the turn with no text, tool call or usage, so the model may never have seen "
    "the prompt. Check the agent's login and settings, then retry with a new key.",
)
INVALID_USAGE = make_failure(
    ErrorCode.AGENT_ERROR,
    "The agent reported tokens that are negative or not whole, or an impossible cost. Update it.",
)
NO_USAGE = make_failure(
    ErrorCode.AGENT_ERROR,
    "The agent finished, but reported no usage that can be priced, although the turn has a budget. "
    "Use an agent that reports it, or remove --budget.",
)
UNMETERED = make_failure(
    ErrorCode.BUDGET_UNPRICED,
    "The budget cannot be enforced: a command reports no usage. Remove --budget.",
)
NO_CHANGES = Completion(
    "failed",
    ErrorInfo(
        ErrorCode.NO_CHANGES,
        "The repository is as it was at the start, although --require-changes is set. "
        "See the answer in `text`, and any requests in `denied`.",
    ),
    feedback="The task is not finished: it must change the repository, and its files are as they "
    "were at the start. Ignored files do not count. Make the changes that the task needs.",
)
FOREIGN_CHANGES = Completion(
    "failed",
    ErrorInfo(
        ErrorCode.NO_CHANGES,
        "The repository has changed, but the agent called no tool that wrote those files, so "
        "--require-changes is not met. If the agent reports no tool calls, add --worktree.",
    ),
    feedback="The task is not finished: it must change the repository, and you have edited no "
    "file. Make the changes that the task needs.",
)
CONCURRENT_CHANGES = make_failure(
    ErrorCode.NO_CHANGES,
    "The repository has changed, but another turn or a merge could write there meanwhile, and this "
    "agent's edit tools changed nothing, so --require-changes is not met. Review the changes, and "
    "give concurrent work --worktree.",
)
BASELINE_LOST = make_failure(
    ErrorCode.START_FAILED,
    "--require-changes could not be checked: its record of the repository before the first turn "
    "has been pruned. Review the work so far, and use a new key.",
)
NO_TURN_TO_STEER = make_failure(ErrorCode.AGENT_BUSY, "No turn is running that could be steered.")
NOT_STEERABLE = make_failure(
    ErrorCode.CANNOT_STEER, "This provider cannot be steered. Use --busy queue or --busy interrupt."
)
NOT_DRIVABLE = ErrorInfo(
    ErrorCode.CANNOT_STEER, "No turn is running that can take input. Send a prompt."
)
INPUT_CLOSED = ErrorInfo(
    ErrorCode.INVALID_REQUEST,
    "The command's input is closed. Start it with --hold-input to drive it.",
)
INPUT_BUFFER_FULL = ErrorInfo(
    ErrorCode.LIMIT_EXCEEDED, "The input buffer is full. Wait for the command to start, then retry."
)
STDIN_CLOSED = make_failure(
    ErrorCode.AGENT_ERROR,
    "The agent closed its stdin, so it can receive no prompt, answer or interrupt. "
    "Check the provider's command, and any script that wraps it.",
)
LINE_TOO_LONG = make_failure(
    ErrorCode.LIMIT_EXCEEDED,
    f"The agent wrote a line of more than {MAX_LINE_BYTES >> 20} MiB. Have it print less at once.",
)


def build_checkpoint_lost(checkpoint_error: str, is_unknown: bool) -> Completion:
    cause = f"The agent's checkpoint could not be read ({checkpoint_error})"
    if is_unknown:
        return _make_unknown(f"{cause}, so its processes were sent SIGKILL.")
    hint = "Run the commands that `corral doctor` lists, then retry."
    return make_failure(ErrorCode.QUARANTINED, f"{cause}. {hint}")


def get_reboot_completion(had_prompt: bool) -> Completion:
    return PROCESS_LOST if had_prompt else REBOOTED


def build_conversation_in_use(agent_id: str) -> Completion:
    message = f"The agent {agent_id} has this conversation open. Send it the prompt, or stop it."
    return make_failure(ErrorCode.CANNOT_RESUME, message)


def build_start_timeout(timeout_s: float) -> Completion:
    message = (
        f"The agent was not ready in {timeout_s:g} s. Run it by hand or raise --start-timeout."
    )
    return make_failure(ErrorCode.START_TIMEOUT, message)


def build_stall_timeout(timeout_s: float) -> Completion:
    message = f"The agent sent no output for {timeout_s:g} s. To allow more, raise --stall-timeout."
    return Completion("timed_out", ErrorInfo(ErrorCode.AGENT_STALLED, message))


def build_permission_timeout(title: str, timeout_s: float) -> Completion:
    message = (
        f"The permission request for {title!r} had no answer in {timeout_s:g} s. "
        "Next time, answer with `corral permit`, or allow it by --permissions or a rule."
    )
    return make_failure(ErrorCode.PERMISSION_UNANSWERED, message)


def build_denied(title: str) -> Completion:
    message = f"The agent ended the turn when {title!r} was denied. See --permissions."
    return make_failure(ErrorCode.PERMISSION_DENIED, message)


def build_adapter_failure(error: Exception) -> Completion:
    message = f"corral could not parse the agent's output: {repr(error)[:500]}."
    return make_failure(ErrorCode.AGENT_ERROR, f"{message} See `corral logs`.")


def build_unpriced(model: str | None) -> Completion:
    hint = (
        f'{model!r} has no price. Add [prices."{model}"] to config.toml'
        if model
        else "this provider reports no cost. Name a priced model with --model"
    )
    return make_failure(
        ErrorCode.BUDGET_UNPRICED, f"The budget cannot be enforced: {hint}, or remove --budget."
    )


def build_exit_failure(event: TreeExited, in_turn: bool, is_one_shot: bool) -> Completion:
    if event.problem:
        return Completion("failed", event.problem)
    outcome = describe_exit(event.exit_code)
    if not in_turn:
        return make_failure(ErrorCode.START_FAILED, f"The agent {outcome} before it was ready.")
    if is_one_shot:
        return make_failure(ErrorCode.AGENT_EXITED, f"The command {outcome}.")
    return make_failure(ErrorCode.AGENT_EXITED, f"The agent {outcome} in the middle of the turn.")


def build_output_invalid(violations: list[str]) -> Completion:
    details = "".join(f"\n- {violation}" for violation in violations)
    error = ErrorInfo(ErrorCode.OUTPUT_INVALID, f"The answer does not fit --schema:{details}")
    feedback = (
        f"Your final answer does not fit the required JSON Schema:{details}\n\n"
        "Give the whole answer again, corrected. Do not repeat work that is already done."
    )
    return Completion("failed", error, feedback=feedback)


def build_check_not_run(check: BuiltInCheck, cause: str) -> Completion:
    """It has no feedback, and so uses no attempt."""
    if check in ("schema", "answer"):
        code = ErrorCode.INVALID_REQUEST if check == "schema" else ErrorCode.OUTPUT_INVALID
        hint = "Simplify the schema, above all its patterns and references."
        return make_failure(code, f"--schema could not be checked: {cause}. {hint}")
    code = ErrorCode.START_FAILED if check == "baseline" else ErrorCode.NO_CHANGES
    hint = "Check that `git status` works there, and that large files are ignored."
    return make_failure(code, f"--require-changes could not be checked: {cause}. {hint}")


def add_stderr(completion: Completion, stderr: str) -> Completion:
    """Append `stderr` to an error that the agent caused, as it often names the cause."""
    error = completion.error
    if not (error and error.code in _AGENT_ERROR_CODES and stderr.strip()):
        return completion
    message = f"{error.message} Its stderr ends:\n{stderr.strip()}"
    return replace(completion, error=ErrorInfo(error.code, message))
