"""Error codes, and the one exception that carries them."""

from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import Struct

from corral.protocol.redaction import Unredacted

if TYPE_CHECKING:
    from corral.protocol.api.results import Operation


class ErrorCode(StrEnum):
    # A request was rejected.
    INVALID_REQUEST = "invalid_request"
    INVALID_CONFIG = "invalid_config"
    KEY_CONFLICT = "agent_request_key_conflict"
    KEY_NOT_FOUND = "key_not_found"
    AGENT_NOT_FOUND = "agent_not_found"
    AGENT_AMBIGUOUS = "agent_ambiguous"
    WORKSPACE_NOT_FOUND = "workspace_not_found"
    WORKSPACE_AMBIGUOUS = "workspace_ambiguous"
    PROVIDER_NOT_FOUND = "provider_not_found"
    NOTHING_TO_RESOLVE = "nothing_to_resolve"
    NOTHING_TO_PERMIT = "nothing_to_permit"
    CANNOT_STEER = "agent_cannot_be_steered"
    LIMIT_EXCEEDED = "limit_exceeded"
    STORAGE_FAILED = "storage_failed"
    JOURNAL_UNUSABLE = "journal_unusable"
    DAEMON_UNAVAILABLE = "daemon_unavailable"
    VERSION_MISMATCH = "version_mismatch"
    UNSUPPORTED_PLATFORM = "unsupported_platform"
    UNSUPPORTED_OPTION = "unsupported_option"
    SANDBOX_UNAVAILABLE = "sandbox_unavailable"
    WORKSPACE_NOT_MERGED = "workspace_not_merged"
    TEMPORAL_UNAVAILABLE = "temporal_unavailable"
    FORBIDDEN = "forbidden"
    HOST_NOT_FOUND = "host_not_found"
    HOST_UNREACHABLE = "host_unreachable"
    HUB_UNREACHABLE = "hub_unreachable"
    HUB_BUSY = "hub_busy"

    # An operation did not succeed.
    CANCELED = "agent_request_canceled"
    OUTCOME_UNKNOWN = "agent_request_outcome_unknown"
    QUARANTINED = "agent_quarantined"
    OVER_BUDGET = "over_budget"
    BUDGET_UNPRICED = "budget_unpriced"
    TASKS_FAILED = "tasks_failed"
    VERIFY_FAILED = "verify_failed"
    OUTPUT_INVALID = "output_invalid"
    NO_CHANGES = "no_changes"
    RESOURCE_LIMIT_EXCEEDED = "resource_limit_exceeded"
    MERGE_CONFLICT = "merge_conflict"
    AGENT_BUSY = "agent_busy"
    DIRECTORY_MISSING = "workspace_directory_missing"
    PROJECT_NOT_FOUND = "project_not_found"
    PROJECT_MISSING = "project_directory_missing"
    BRANCH_MISSING = "worktree_branch_missing"
    WORKSPACE_FAILED = "workspace_failed"
    SETUP_FAILED = "workspace_setup_failed"
    COMMAND_NOT_FOUND = "command_not_found"
    START_FAILED = "agent_start_failed"
    START_TIMEOUT = "agent_start_timeout"
    CANNOT_RESUME = "agent_cannot_resume"
    AGENT_EXITED = "agent_exited"
    AGENT_ERROR = "agent_error"
    AGENT_STALLED = "agent_stalled"
    LOGIN_REFUSED = "agent_login_refused"
    RATE_LIMITED = "agent_rate_limited"
    OVERLOADED = "agent_overloaded"
    BILLING_LIMIT = "agent_billing_limit"
    CONTEXT_OVERFLOW = "agent_context_overflow"
    MODEL_REFUSED = "agent_refused"
    EMPTY_TURN = "empty_turn"
    PROMPT_BLOCKED = "prompt_blocked"
    UNTRUSTED_SETTINGS = "untrusted_settings"
    PERMISSION_DENIED = "permission_denied"
    PERMISSION_UNANSWERED = "permission_unanswered"
    KEEPER_LOST = "keeper_lost"
    RESOLVED_AS_FAILED = "resolved_as_failed"
    DEPENDENCY_FAILED = "dependency_failed"


# A repeat of a key that ended with one of these continues its conversation.
OUTAGE_CODES = (ErrorCode.RATE_LIMITED, ErrorCode.OVERLOADED, ErrorCode.LOGIN_REFUSED)
RETRY_ADVICE = "Try again later"  # ends the message of a limit, unless corral retries by itself


class ErrorInfo(Struct, frozen=True):
    """The cause and the next step. `code` is a plain string, so that old clients read new codes."""

    code: Unredacted[str]
    message: str


class CorralError(Exception):
    """A request was rejected, or `Operation.check()` found an operation that did not succeed."""

    def __init__(self, code: str, message: str, operation: Operation | None = None) -> None:
        super().__init__(code, message)
        self.operation = operation  # if `check()` raised it
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def problem(self) -> ErrorInfo:
        return ErrorInfo(self.code, self.message)
