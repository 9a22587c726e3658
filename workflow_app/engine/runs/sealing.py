"""Opens an event's data for another service, which could not read it encrypted."""

from contextlib import suppress
from typing import Any

from ...codecs import chain
from ...exceptions import ValueUnavailable
from ...execution.broker import Feature
from ...models import EngineRun
from ...protocol.history import EVENT_WAITS, from_base64, to_base64


def for_run(run: EngineRun, result: dict[str, Any]) -> dict[str, Any]:
    """A step's result, with an event's data opened if the run is another service's."""
    if run.path or result.get("stepType") not in EVENT_WAITS or not Feature.WORKERS.is_active:
        return result
    with suppress(ValueUnavailable):
        if out := result.get("out"):
            return {**result, "out": to_base64(chain.unwrap(from_base64(out), "It", "event"))}
    return result
