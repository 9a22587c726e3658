"""Encrypts what reaches the engine from outside, and opens what it sends there.

It does so only for this project's own workflows: another service could not read it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from ...codecs import chain, encryption
from ...exceptions import ValueUnavailable
from ...execution.broker import Feature
from ...host import targets
from ...models import EngineRun
from ...protocol.commands import StartRun
from ...protocol.headers import users_own
from ...protocol.history import EVENT_WAITS, from_base64, to_base64

T = TypeVar("T")


def admit_event(data: bytes) -> bytes:
    """Who will take it is not known yet, so it is wrapped for anyone."""
    return chain.admit(data, "event") if Feature.WORKERS.is_active else data


def admit_start(command: T) -> T:
    if not (
        isinstance(command, StartRun) and Feature.WORKERS.is_active and targets.local_path(command.run.url)
    ):
        return command
    headers = command.options.headers
    own = encryption.seal_headers(
        {name: value for name, value in users_own(headers).items() if not encryption.is_sealed(value)}
    )
    options = replace(command.options, headers={**headers, **own})
    return replace(command, body=chain.admit(command.body, "payload"), options=options)


def for_run(run: EngineRun, result: dict[str, Any]) -> dict[str, Any]:
    """A step's result, with an event's data opened if the run is another service's."""
    if run.path or result.get("stepType") not in EVENT_WAITS or not Feature.WORKERS.is_active:
        return result
    with suppress(ValueUnavailable):
        if out := result.get("out"):
            return {**result, "out": to_base64(chain.unwrap(from_base64(out), "It", "event"))}
    return result
