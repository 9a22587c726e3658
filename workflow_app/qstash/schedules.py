"""This project's schedules at QStash, which an account may share with other projects."""

import hashlib
from typing import Any

from ..conf import conf
from ..exceptions import BrokerError, UnsupportedFeature
from ..execution.broker import require_ticks
from ..protocol import headers as h
from ..protocol.schedules import SCHEDULE_NAME, Ticks
from .transport import Transport

_CRON, _ID = "upstash-cron", "upstash-schedule-id"


class HostedSchedules:
    """An id tells which project made a schedule, and whether it is declared in the code."""

    def __init__(self) -> None:
        url, token, _ = conf.account()
        self._transport = Transport(url, token)
        project = hashlib.sha256(conf.base_url.encode()).hexdigest()[:12]
        self._prefixes = {True: f"wfa-{project}-code-", False: f"wfa-{project}-made-"}

    def listed(self) -> set[tuple[str, bool]]:
        """Their names, each with whether it is declared."""
        reply = self._transport.request("GET", "schedules") or []
        if not isinstance(reply, list):
            raise BrokerError(f"QStash's reply is not a list: {reply!r:.200}. Check QSTASH_URL.")
        ids = [str(item.get("scheduleId")) for item in reply if isinstance(item, dict)]
        return {
            (each.removeprefix(prefix), is_declared)
            for is_declared, prefix in self._prefixes.items()
            for each in ids
            if each.startswith(prefix)
        }

    def save(self, name: str, url: str, ticks: Ticks, payload: str, *, is_declared: bool) -> None:
        try:
            require_ticks(ticks)  # it may have been made under the engine
        except UnsupportedFeature as error:
            raise UnsupportedFeature(f"Schedule {name!r}: {error}") from None
        headers = {
            _ID: self._prefixes[is_declared] + name,
            _CRON: f"CRON_TZ={ticks.timezone} {ticks.portable_cron}",
            h.CONTENT_TYPE: h.JSON,
            h.METHOD: "POST",
            **h.forwarding({SCHEDULE_NAME: name}),
        }
        self._request(name, "POST", url, headers, payload.encode())

    def remove(self, name: str, *, is_declared: bool) -> None:
        self._request(name, "DELETE", self._prefixes[is_declared] + name)

    def pause(self, name: str, *, is_declared: bool, is_paused: bool) -> None:
        self._request(
            name, "PATCH", f"{self._prefixes[is_declared]}{name}/{'pause' if is_paused else 'resume'}"
        )

    def _request(self, name: str, method: str, path: str, *message: Any) -> None:
        try:
            self._transport.request(method, f"schedules/{path}", *message)
        except BrokerError as error:
            # One that QStash does not have is as good as removed or paused.
            if method == "POST" or error.status != 404:
                error.args = (f"Schedule {name!r}: {error}",)
                raise
