"""This project's schedules at QStash, which an account may share with other projects."""

import hashlib

from ..conf import conf
from ..execution.broker import require_ticks
from ..protocol import headers as h
from ..protocol.schedules import SCHEDULE_NAME, Ticks
from .transport import Transport, unexpected, unless_missing

_CRON, _ID = "upstash-cron", "upstash-schedule-id"


class HostedSchedules:
    """An id tells which project made a schedule, and whether it is declared in the code."""

    def __init__(self) -> None:
        self._transport = Transport(conf.account())
        project = hashlib.sha256(conf.base_url.encode()).hexdigest()[:12]
        self._prefixes = {True: f"wfa-{project}-code-", False: f"wfa-{project}-made-"}

    def listed(self) -> set[tuple[str, bool]]:
        """Their names, each with whether it is declared."""
        reply = self._transport.request("GET", "schedules") or []
        if not isinstance(reply, list):
            raise unexpected(reply, "a list")
        ids = [str(item.get("scheduleId")) for item in reply if isinstance(item, dict)]
        return {
            (each.removeprefix(prefix), is_declared)
            for is_declared, prefix in self._prefixes.items()
            for each in ids
            if each.startswith(prefix)
        }

    def save(self, name: str, url: str, ticks: Ticks, payload: str, *, is_declared: bool) -> None:
        require_ticks(ticks)  # it may have been made under the engine
        headers = {
            _ID: self._prefixes[is_declared] + name,
            _CRON: f"CRON_TZ={ticks.timezone} {ticks.portable_cron}",
            h.CONTENT_TYPE: h.JSON,
            h.METHOD: "POST",
            **h.forwarding({SCHEDULE_NAME: name}),
        }
        self._transport.request("POST", f"schedules/{url}", headers, payload.encode())

    def remove(self, name: str, *, is_declared: bool) -> None:
        with unless_missing():
            self._transport.request("DELETE", f"schedules/{self._prefixes[is_declared]}{name}")

    def pause(self, name: str, *, is_declared: bool, is_paused: bool) -> None:
        action = "pause" if is_paused else "resume"
        with unless_missing():  # one that QStash lacks does not tick
            self._transport.request("PATCH", f"schedules/{self._prefixes[is_declared]}{name}/{action}")
