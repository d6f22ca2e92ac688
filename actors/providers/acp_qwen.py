"""Qwen Code's extensions of ACP."""

from typing import Any

from corral.actors.providers import errors
from corral.actors.providers.acp_messages import AcpParams
from corral.actors.providers.acp_usage import UsageMeter
from corral.actors.providers.events import Retrying, UsageReport, is_count
from corral.actors.providers.json_values import get_field, get_string

RETRY_METHOD = "qwen/notify/session/retry-status"


def record_usage(meter: UsageMeter, meta: Any) -> tuple[UsageReport, ...]:
    """`meta` is that of an empty text chunk, which reports the model or the usage of one call."""
    meter.model = get_string(meta, "executionLifecycle", "model") or meter.model
    usage = get_field(meta, "usage")
    report = meter.record_call(usage, None) if usage else None
    return (report,) if report else ()


def parse_retry(status: AcpParams) -> tuple[Retrying, ...]:
    if not is_count(status.delay_ms):  # the retries have ended
        return ()
    error = errors.parse_acp_error({"code": status.status_code, "message": status.error_message})
    return (Retrying(error, status.delay_ms / 1000),)
