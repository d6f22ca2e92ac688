"""The error responses of the scripted model, with each vendor's status, headers and body."""

import math
import time
from dataclasses import dataclass, field
from typing import Literal

from tests.real_agents.model_apis import Json

type FailureKind = Literal[
    "rate_limit",  # of an API key, per minute
    "usage_limit",  # of a subscription, or Gemini's daily quota
    "overload",
    "server_error",
    "login",
    "billing",
    "context",
    "disconnect",  # the connection is closed with no response
]


@dataclass(frozen=True)
class Failure:
    status: int
    body: Json
    headers: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Outage:
    kind: FailureKind
    ends_at: float = math.inf  # Unix time. A limit's response announces it if it is finite
    unaffected_api: str | None = None

    def affects(self, api_name: str) -> bool:
        return time.time() < self.ends_at and api_name != self.unaffected_api

    def build_failure(self, api_name: str) -> Failure:
        """`status` is 0 for the kind "disconnect"."""
        if self.kind == "disconnect":
            return Failure(0, {})
        reset_at = math.ceil(self.ends_at) if math.isfinite(self.ends_at) else None
        delay_s = reset_at and max(math.ceil(reset_at - time.time()), 1)
        return _BUILDERS[api_name](self.kind, reset_at, delay_s)


def build_anthropic_failure(
    kind: FailureKind, reset_at: int | None, delay_s: int | None
) -> Failure:
    status, error_type, message = {
        "rate_limit": (
            429,
            "rate_limit_error",
            "This request would exceed your organization's rate limit of 50 requests per minute.",
        ),
        "usage_limit": (
            429,
            "rate_limit_error",
            "This request would exceed your account's rate limit. Please try again later.",
        ),
        "overload": (529, "overloaded_error", "Overloaded"),
        "server_error": (500, "api_error", "Internal server error"),
        "login": (401, "authentication_error", "invalid x-api-key"),
        "billing": (
            400,
            "invalid_request_error",
            "Your credit balance is too low to access the Anthropic API.",
        ),
        "context": (
            400,
            "invalid_request_error",
            "prompt is too long: 250000 tokens > 200000 maximum",
        ),
    }[kind]
    headers: dict[str, object] = {"retry-after": delay_s} if status == 429 else {}
    if kind == "usage_limit":
        headers |= {
            "anthropic-ratelimit-unified-status": "rejected",
            "anthropic-ratelimit-unified-representative-claim": "five_hour",
            "anthropic-ratelimit-unified-reset": reset_at,
        }
    body = {"type": "error", "error": {"type": error_type, "message": message}}
    return Failure(status, body, headers)


def build_openai_failure(kind: FailureKind, reset_at: int | None, delay_s: int | None) -> Failure:
    advice = f" Please try again in {delay_s}s." if delay_s else ""
    status, error_type, code, message = {
        "rate_limit": (
            429,
            "requests",
            "rate_limit_exceeded",
            f"Rate limit reached on requests per min (RPM): Limit 500, Used 500.{advice}",
        ),
        "usage_limit": (429, "usage_limit_reached", None, "The usage limit has been reached"),
        "overload": (503, "server_error", "server_is_overloaded", "The server is overloaded."),
        "server_error": (500, "server_error", None, "The server had an error."),
        "login": (401, "invalid_request_error", "invalid_api_key", "Incorrect API key provided."),
        "billing": (
            429,
            "insufficient_quota",
            "insufficient_quota",
            "You exceeded your current quota, please check your plan and billing details.",
        ),
        "context": (
            400,
            "invalid_request_error",
            "context_length_exceeded",
            "Your input exceeds the context window of this model.",
        ),
    }[kind]
    error: dict[str, object] = {"message": message, "type": error_type, "param": None, "code": code}
    headers: dict[str, object] = {"retry-after": delay_s} if kind == "rate_limit" else {}
    if kind == "usage_limit":
        error |= {"plan_type": "plus", "resets_at": reset_at}
        headers = {
            "x-codex-primary-used-percent": 100,
            "x-codex-primary-window-minutes": 300,
            "x-codex-primary-reset-at": reset_at,
        }
    return Failure(status, {"error": error}, headers)


def build_gemini_failure(kind: FailureKind, reset_at: int | None, delay_s: int | None) -> Failure:
    quota = "You exceeded your current quota, please check your plan and billing details."
    quota += f"\nPlease retry in {delay_s}s." if delay_s else ""
    status, name, message = {
        "rate_limit": (429, "RESOURCE_EXHAUSTED", quota),
        "usage_limit": (429, "RESOURCE_EXHAUSTED", quota),
        "overload": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
        "server_error": (500, "INTERNAL", "An internal error has occurred."),
        "login": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
        "billing": (403, "PERMISSION_DENIED", "This API method requires billing to be enabled."),
        "context": (
            400,
            "INVALID_ARGUMENT",
            "The input token count (1200000) exceeds the maximum number of tokens allowed.",
        ),
    }[kind]
    details = []
    if status == 429:
        period = "Minute" if kind == "rate_limit" else "Day"
        violations = [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}]
        details = [{"@type": f"{_GOOGLE_RPC}.QuotaFailure", "violations": violations}]
        if delay_s:
            details.append({"@type": f"{_GOOGLE_RPC}.RetryInfo", "retryDelay": f"{delay_s}s"})
    error = {"code": status, "message": message, "status": name, "details": details}
    return Failure(status, {"error": error})


_GOOGLE_RPC = "type.googleapis.com/google.rpc"
_BUILDERS = {
    "anthropic": build_anthropic_failure,
    "openai": build_openai_failure,
    "gemini": build_gemini_failure,
}
