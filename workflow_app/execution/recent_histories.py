"""Keeps a web process from parsing a long history again for each delivery."""

import threading
from contextlib import suppress

from ..exceptions import ProtocolError
from ..protocol.history import History, parse_entries

# Bytes of request bodies: the least that is worth keeping, and the most that is kept in all
MIN_BYTES = 16 * 1024
CACHE_BYTES = 4 * 1024 * 1024


class RecentHistories:
    """A body that repeats its run's last one, byte for byte, is parsed only from where that ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By run, oldest first: how a body that continues the history begins
        self._known: dict[str, tuple[bytes, History]] = {}

    def parse(self, run_id: str, body: bytes) -> History:
        history = self._continued(run_id, body) or History(parse_entries(body))
        # Taken first: once it is kept, another thread may extend it.
        delivered = history.until(history.length)
        if MIN_BYTES <= len(body) <= CACHE_BYTES:
            self._keep(run_id, body.rstrip().removesuffix(b"]") + b",", history)
        return delivered

    def _continued(self, run_id: str, body: bytes) -> History | None:
        with self._lock:
            beginning, history = self._known.pop(run_id, (b"", None))
        if history and body.startswith(beginning):
            with suppress(ProtocolError):  # parsing it whole will say where the fault is
                history.extend(parse_entries(b"[" + body[len(beginning) :]))
                return history
        return None

    def _keep(self, run_id: str, beginning: bytes, history: History) -> None:
        with self._lock:
            self._known[run_id] = beginning, history
            while sum(len(text) for text, _ in self._known.values()) > CACHE_BYTES:
                del self._known[next(iter(self._known))]


recent_histories = RecentHistories()
