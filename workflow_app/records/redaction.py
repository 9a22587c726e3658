"""Keeps signatures, cookies and credentials out of the records."""

import re
from dataclasses import replace
from typing import Any

from ..execution.listings import RunLog, StepLog
from ..protocol import history, values
from ..protocol.headers import REDACTED, SECRET_NAME, redact_headers
from ..protocol.history import CALL, CREATE_WEBHOOK, NOTIFY, WAIT_FOR_WEBHOOK, Entry, StepEntry, to_base64
from ..protocol.results import read_request

_URL_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_URL_PARAMETER = re.compile(r"(?<=[?&])([^=&]+)=[^&]*")
# A workflow may pass a webhook's URL on, so it can be in any value or error, also of another run.
_WEBHOOK_URL = r"(?<=/workflows/hooks/)[^\s\"'<>?#]+"
# A log has a webhook's request as plain JSON, in the shape of a call's response.
_REDACTED_AS = {CALL: CALL, WAIT_FOR_WEBHOOK: CALL, CREATE_WEBHOOK: CREATE_WEBHOOK, NOTIFY: NOTIFY}


def redact_url(url: str) -> str:
    def redact(match: re.Match[str]) -> str:
        return f"{match[1]}={REDACTED}" if SECRET_NAME.search(match[1]) else match[0]

    return _URL_PARAMETER.sub(redact, _URL_LOGIN.sub("", url))


def redact_step(step: StepEntry) -> StepEntry:
    out = step.out and redact_output(step.kind, step.out)
    return step if out is step.out else step._replace(out=out)


def redact_output(kind: str, out: str) -> str:
    """A step's ``out`` without what the broker or a third party put in it. Users' own values stay."""
    if kind == CALL:
        return _redact_exchange(out)
    if kind == WAIT_FOR_WEBHOOK and read_request(data := history.from_base64(out)):
        return to_base64(_redact_exchange(data.decode()).encode())
    if kind in (CREATE_WEBHOOK, NOTIFY) and isinstance(fields := values.decode(out), dict):
        if kind == CREATE_WEBHOOK:  # whoever has its URL or its id can answer the webhook
            return values.dumps({"webhookUrl": REDACTED, "eventId": REDACTED})
        for reply in fields.get("notifyResponse") or []:
            if isinstance(reply, dict) and isinstance(reply.get("waiter"), dict):
                reply["waiter"] = _redact_waiter(reply["waiter"])
        return values.dumps(fields)
    return out


def _redact_waiter(waiter: dict[str, Any]) -> dict[str, Any]:
    return {
        "url": redact_url(str(waiter.get("url") or "")),
        "deadline": waiter.get("deadline"),
        "headers": redact_headers(waiter.get("headers") or {}),
    }


def redact_entry(entry: Entry, step: StepEntry | None) -> Entry:
    # Replay skips a call's own entries, and they hold all that was sent to a third party.
    if entry.call_type in (history.TO_CALLBACK, history.FROM_CALLBACK):
        return entry._replace(body="")
    # Replay needs a webhook as the workflow got it. No page shows entries, and an export disguises it.
    if step is None or step.kind == CREATE_WEBHOOK or (redacted := redact_step(step)) is step:
        return entry
    return with_output(entry, redacted.out)


def with_output(entry: Entry, out: str | None) -> Entry:
    return entry._replace(body=to_base64(values.dumps({**values.loads(entry.data), "out": out}).encode()))


def redact_callback(body: bytes) -> str:
    """Only what a replay needs of a callback. The payload is in the run's first entry."""
    fields = values.decode(body)
    if not isinstance(fields, dict):
        return ""
    kept = {
        name: fields[name] for name in ("status", "header", "body", "retried", "maxRetries") if name in fields
    }
    return _redact_exchange(values.dumps(kept))


def _redact_exchange(text: str) -> str:
    fields = values.decode(text)
    if not (isinstance(fields, dict) and isinstance(fields.get("header"), dict)):
        return text
    fields["header"] = redact_headers(fields["header"])
    if isinstance(fields.get("url"), str):
        fields["url"] = REDACTED  # only a webhook's request has one, and it is the secret
    return values.dumps(fields)


def without_credentials(log: RunLog) -> RunLog:
    webhooks = [s.output for s in log.steps if s.kind == CREATE_WEBHOOK and isinstance(s.output, dict)]
    event_ids = [re.escape(str(webhook["eventId"])) for webhook in webhooks if webhook.get("eventId")]
    secrets = re.compile("|".join([_WEBHOOK_URL, *event_ids]))

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {hide(key): hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [hide(each) for each in value]
        return secrets.sub(REDACTED, value) if isinstance(value, str) else value

    return replace(
        log,
        payload=hide(log.payload),
        result=hide(log.result),
        error=hide(log.error),
        steps=[replace(step, output=hide(_output(step))) for step in log.steps],
        failed_attempts=[replace(each, message=hide(each.message)) for each in log.failed_attempts],
    )


def _output(step: StepLog) -> Any:
    if step.kind in _REDACTED_AS and isinstance(step.output, dict):
        return values.decode(redact_output(_REDACTED_AS[step.kind], values.dumps(step.output)))
    return step.output
