"""The last step of a generation, after which the run goes on with an empty history."""

from typing import Any, NoReturn

from ...brokers.features import Feature
from ...codecs import chain
from ...exceptions import UsageError
from ...middleware import continuing
from ...protocol.commands import ContinueRun
from ...protocol.history import CONTINUE, StepEntry
from .base import Attempt, RemoteStep


class ContinueAsNew(RemoteStep[NoReturn]):
    kind = CONTINUE

    def __init__(self, payload: Any) -> None:
        super().__init__("continue_as_new")
        self.payload = payload

    def check_features(self) -> None:
        Feature.CONTINUE_AS_NEW.require()

    def send(self, attempt: Attempt) -> None:
        payload = chain.write_payload(self.payload, "The payload of continue_as_new()", attempt.run.url)
        headers = continuing(attempt.request.headers)
        attempt.broker.control(ContinueRun(attempt.run, attempt.step, payload.encode(), headers))

    def read(self, entry: StepEntry) -> NoReturn:
        raise UsageError(
            "continue_as_new() has no result, so it cannot be stubbed. Stub the steps before it."
        )
