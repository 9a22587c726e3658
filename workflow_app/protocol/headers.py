"""The protocol's header names, and which headers belong to the user."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from .errors import BadArgument

# Names are in lower case everywhere inside the app.
Headers = dict[str, str]

PROTOCOL_VERSION = "1"
FEATURES = "LazyFetch,InitialBody,WF_DetectTrigger,WF_TriggerOnConfig"
CALL_FEATURES = "WF_NoDelete,InitialBody"
STEP_SETTINGS_FEATURE = "WF_StepConfig"
JSON = "application/json"

PREFIX = "upstash-"
FORWARD = "upstash-forward-"
CALLBACK = "upstash-callback"
FAILURE_CALLBACK = "upstash-failure-callback"

CONTENT_TYPE = "content-type"
CONTENT_DEDUPLICATION = "upstash-content-based-deduplication"
DEDUPLICATION_ID = "upstash-deduplication-id"
DELAY = "upstash-delay"
ERROR_STEP_NAME = "upstash-error-step-name"
FEATURE_SET = "upstash-feature-set"
FLOW_CONTROL_KEY = "upstash-flow-control-key"
FLOW_CONTROL_VALUE = "upstash-flow-control-value"
LABEL = "upstash-label"
MESSAGE_ID = "upstash-message-id"
METHOD = "upstash-method"
NON_RETRYABLE = "upstash-nonretryable-error"
NOT_BEFORE = "upstash-not-before"
RETRIED = "upstash-retried"
RETRIES = "upstash-retries"
RETRY_AFTER = "retry-after"
RETRY_DELAY = "upstash-retry-delay"
SIGNATURE = "upstash-signature"
TIMEOUT = "upstash-timeout"
# On a failed answer whose step needs no further ``step_ended`` signal. The failure callback repeats it.
SIGNALLED = "workflow-app-signalled"
# Among a run's own headers: what middleware carries
CARRIED = "workflow-app-carried"

CALL_TYPE = "upstash-workflow-calltype"
CREATED_AT = "upstash-workflow-createdat"
GUARD_MARKER = "upstash-workflow-step-config"
INIT = "upstash-workflow-init"
INVOKE = "upstash-workflow-invoke"
INVOKE_COUNT = "upstash-workflow-invoke-count"
IS_CALL_RESULT = "upstash-workflow-callback"
IS_FAILURE = "upstash-workflow-is-failure"
IS_FAILURE_CALLBACK = "upstash-workflow-failure-callback"
NO_FAILURE_HANDLER = "upstash-workflow-failure-callback-notfound"
RUN_ID = "upstash-workflow-runid"
SDK = "upstash-workflow-sdk"
SDK_VERSION = "upstash-workflow-sdk-version"
TRIGGER_BY_SDK = "upstash-workflow-trigger-by-sdk"
UNKNOWN_SDK = "upstash-workflow-unknown-sdk"
URL = "upstash-workflow-url"

# Which step a call result belongs to
STEP_CONCURRENT = "upstash-workflow-concurrent"
STEP_CONTENT_TYPE = "upstash-workflow-contenttype"
STEP_ID = "upstash-workflow-stepid"
STEP_NAME = "upstash-workflow-stepname"
STEP_TYPE = "upstash-workflow-steptype"

REDACTED = "[redacted]"
SECRET_NAME = re.compile(
    "api|auth|cookie|credential|csrf|hmac|jwt|key|pass|secret|session|sign|token", re.IGNORECASE
)

_TRANSPORT = frozenset(
    {
        *("accept-encoding", "connection", "content-length", "expect", "host", "keep-alive", "te"),
        *("trailer", "transfer-encoding", "upgrade", "cdn-loop", "forwarded", "render-proxy-ttl", "rndr-id"),
        *("true-client-ip", "via", "x-amzn-trace-id", "x-cloud-trace-context", "x-real-ip"),
        *("x-request-start", "x-varnish"),
    }
)
_TRANSPORT_PREFIXES = (
    *(PREFIX, "akamai-", "cf-", "cloudfront-", "fastly-", "fly-", "proxy-"),
    *("x-amz-cf-", "x-envoy-", "x-forwarded-", "x-vercel-"),
)
# Credentials that a sender gives to a CDN. A CDN never adds these, so they count as the user's own.
CDN_CREDENTIALS = frozenset(
    {
        "cf-access-client-id",
        "cf-access-client-secret",
        "x-vercel-protection-bypass",
        "x-vercel-set-bypass-cookie",
    }
)
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,200}")
_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]{0,16000}")
_COUNT = re.compile(r"[0-9]{1,18}")


class Message(NamedTuple):
    """A command, as QStash's API takes it."""

    destination: str
    headers: Headers
    body: bytes


def lowered(headers: Mapping[str, str]) -> Headers:
    return {name.lower(): value for name, value in headers.items()}


def check_headers(headers: Mapping[str, str] | None) -> Headers:
    """Headers that a user gave, if HTTP can carry them unchanged."""
    if not isinstance(headers, Mapping | None):
        raise BadArgument(f"Headers must be a dict of names and values, not {type(headers).__name__}.")
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise BadArgument(f"{name!r:.80} is not a valid header name.")
        if not isinstance(value, str):
            raise BadArgument(f"The header {name!r} must be text, not {type(value).__name__}: use str().")
        if not _VALUE.fullmatch(value):
            raise BadArgument(
                f"The header {name!r} must be one line of Latin-1 text, up to 16,000 characters. "
                "Percent-encode other text, or put it in the payload."
            )
    return {name.lower(): value.strip() for name, value in (headers or {}).items()}


def users_own(headers: Headers) -> Headers:
    """Without the headers of the protocol, the transport, a proxy or a CDN."""
    return {
        name: value
        for name, value in headers.items()
        if name in CDN_CREDENTIALS or (name not in _TRANSPORT and not name.startswith(_TRANSPORT_PREFIXES))
    }


def redact_headers(headers: dict[str, Any]) -> dict[str, Any]:
    """Values may be text or, as in the broker's JSON, lists of it."""
    return {
        name: ([REDACTED] if isinstance(value, list) else REDACTED) if SECRET_NAME.search(name) else value
        for name, value in headers.items()
    }


def forwarding(headers: Headers) -> Headers:
    """Ask the broker to deliver these headers."""
    return {FORWARD + name: value for name, value in headers.items()}


def forwarded(headers: Headers) -> Headers:
    """The headers that a message asks the broker to deliver."""
    return {name.removeprefix(FORWARD): value for name, value in headers.items() if name.startswith(FORWARD)}


def nested(callback: str, headers: Headers) -> Headers:
    """Make a message's headers configure its ``callback`` instead."""
    return {f"{callback}-{name.removeprefix(PREFIX)}": value for name, value in headers.items()}


def unnested(callback: str, headers: Headers) -> Headers:
    """The headers that configure a message's ``callback``, as if they were the callback's own."""
    prefix = f"{callback}-"
    return {PREFIX + name.removeprefix(prefix): v for name, v in headers.items() if name.startswith(prefix)}


def read_count(text: str | None) -> int | None:
    return int(match[0]) if text and (match := _COUNT.fullmatch(text.strip())) else None


def read_list(text: str | None) -> list[str]:
    return [item for part in (text or "").split(",") if (item := part.strip())]


def quote_name(name: str) -> str:
    return quote(name, safe="", errors="surrogatepass")


def unquote_name(text: str) -> str:
    try:
        return unquote(text, errors="surrogatepass")
    except UnicodeDecodeError:  # another SDK's name, which was never encoded
        return text
