"""Invalid combinations of options. Clients check them too, so that an error starts no daemon."""

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import (
    MAX_ATTACHMENT_BYTES,
    Attachment,
    Create,
    CreateWorkspace,
    Launch,
    Run,
    SendPrompt,
    TurnRequest,
)
lazy from corral.protocol.api.host_syntax import parse_host_pattern
lazy from corral.protocol.api.mcp_servers import decode_mcp_config

_CHECKS = ("verify", "schema", "require_changes")
_COMMIT_OPTIONS = ("commit", "merge_into")
# A running turn cannot take these.
_TURN_OPTIONS = (*_CHECKS, *_COMMIT_OPTIONS, "attach", "allow", "unanswered")


def validate_options(request: Launch) -> None:
    if isinstance(request, Run) and bool(request.argv) != (request.provider == "exec"):
        raise make_request_error(
            "A command line goes with the provider `exec` only. Use `corral exec`."
        )
    if isinstance(request, Run) and request.stdin and not request.argv:
        raise make_request_error(
            "`stdin` goes with the provider `exec` only. Append it to the prompt."
        )
    if isinstance(request, Run | SendPrompt) and request.prompt.isspace():
        raise make_request_error("The prompt is blank. Say what the agent should do.")
    verify = request.verify if isinstance(request, TurnRequest) else None
    if verify is not None and not verify.strip():  # as from a shell variable that is not set
        raise make_request_error(
            "--verify is blank, so it would pass anything. Name a command, or drop it."
        )
    if isinstance(request, Run) and request.keep and request.archive:
        raise make_request_error("--archive ends the process that --keep would leave. Choose one.")
    if isinstance(request, Run | Create) and request.workspace and request.worktree:
        raise make_request_error(
            "--workspace names an existing workspace, and --worktree creates one. Choose one."
        )
    worktree = request.worktree if isinstance(request, Run | Create | CreateWorkspace) else None
    if worktree and worktree.pr and worktree.base:
        raise make_request_error("--pr and --base both say where the branch starts. Choose one.")
    if worktree and worktree.base_from and (worktree.pr or worktree.base):
        raise make_request_error("`base_from` says where the branch starts. Drop `base` and `pr`.")
    if isinstance(request, Run | SendPrompt):
        _validate_turn_options(request)
    if isinstance(request, Run | Create):
        _validate_agent_options(request)
    if any(not pattern.strip() for pattern in getattr(request, "allow", ())):
        raise make_request_error("An --allow pattern is blank. Name a command, as in 'pytest*'.")


def _validate_turn_options(request: Run | SendPrompt) -> None:
    if isinstance(request, Run) and request.argv and (request.attempts or request.fallback):
        raise make_request_error("A plain command runs once. Drop `attempts` and `fallback`.")
    commits = any(getattr(request, name) for name in _COMMIT_OPTIONS)
    if isinstance(request, Run) and request.keep and commits:
        raise make_request_error(
            "--commit and --merge-into end the process that --keep would leave. Drop --keep."
        )
    has_check = commits or any(getattr(request, name) for name in _CHECKS)
    if (request.attempts or 1) > 1 and not has_check:
        raise make_request_error(
            "--attempts sends a failed check back to the agent, and there is no check. "
            "Add --verify, --schema or --require-changes."
        )
    if isinstance(request, SendPrompt) and request.busy == "steer":
        for name in _TURN_OPTIONS:
            if getattr(request, name):
                raise make_request_error(
                    f"--{name.replace('_', '-')} cannot apply to a turn that is already running. "
                    "Drop it, or use --busy queue instead of --busy steer."
                )
    for fallback in request.fallback if isinstance(request, Run) else ():
        provider, separator, model = fallback.partition(":")
        if provider in ("", "exec") or (separator and not model):
            raise make_request_error(
                f"--fallback {fallback!r} names no agent. Write PROVIDER or PROVIDER:MODEL."
            )
    if request.attach:
        _validate_attachments(request.attach)


def _validate_attachments(attachments: tuple[Attachment, ...]) -> None:
    if sum(len(attachment.data) for attachment in attachments) > MAX_ATTACHMENT_BYTES:
        raise make_request_error(
            f"The attachments have more than {MAX_ATTACHMENT_BYTES >> 20} MiB. Attach fewer."
        )
    for attachment in attachments:
        try:
            if attachment.media_type == "text/plain":
                attachment.data.decode()
        except UnicodeDecodeError:
            message = f"The attachment {attachment.name!r} is not UTF-8. Convert it."
            raise make_request_error(message) from None


def _validate_agent_options(request: Run | Create) -> None:
    if request.fork and request.resume_session:
        raise make_request_error(
            "--fork and --resume-session both name the conversation. Choose one."
        )
    if request.inherits_cwd and (request.workspace or not request.fork):
        raise make_request_error("`inherits_cwd` needs `fork`, and no `workspace`. Drop it.")
    if request.allow_host:
        _validate_host_patterns(request)
    if request.mcp_config is None:
        return
    try:
        servers = decode_mcp_config(request.mcp_config)
    except (ValueError, RecursionError) as error:
        raise make_request_error(f"Invalid mcp_config: {error}.") from None
    if request.delegate and "corral" in servers:
        raise make_request_error(
            "--delegate adds the MCP server 'corral', which --mcp-config has too. Rename that one."
        )


def _validate_host_patterns(request: Run | Create) -> None:
    if request.sandbox is False:
        raise make_request_error("--allow-host applies to a sandbox only. Drop it or --no-sandbox.")
    for pattern in request.allow_host:
        try:
            if (normalized := parse_host_pattern(pattern)) != pattern:
                raise ValueError(f"send {pattern!r} as {normalized!r}")
        except ValueError as error:
            raise make_request_error(f"Invalid allow_host: {error}.") from None


def make_request_error(message: str) -> CorralError:
    return CorralError(ErrorCode.INVALID_REQUEST, message)
