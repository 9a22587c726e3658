"""``RunEventsView``: a run's stream, as server-sent events."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, suppress
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import Http404, HttpRequest, HttpResponseBadRequest, HttpResponseBase, StreamingHttpResponse
from django.views import View

from .client import Client
from .exceptions import RunNotFound
from .execution.listings import StreamEvent
from .host.machine_views import non_atomic
from .protocol.headers import read_count
from .protocol.names import full_run_id
from .protocol.settings import MAX_COUNT

if TYPE_CHECKING:
    from .client.following import Reader

_HEADERS = {"Cache-Control": "no-cache, no-store, no-transform", "X-Accel-Buffering": "no"}
# It has the browser come back at once when a response ends.
_OPENING = b"retry: 200\n\n"


class RunEventsView(View):
    """Give it a URL with ``run_id``, and override ``has_permission``."""

    # Seconds: between two signs of life, and for which a response may hold a thread under WSGI
    keep_alive: float = 15
    wsgi_timeout: float = 20

    def has_permission(self, request: HttpRequest, run_id: str) -> bool:
        return False

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        return non_atomic(super().as_view(**initkwargs))

    def get(self, request: HttpRequest, run_id: str, **_: Any) -> HttpResponseBase:
        from .client.following import Reader  # here, since it needs the models

        try:
            run_id = full_run_id(run_id)
        except ValueError:
            raise Http404 from None
        if not self.has_permission(request, run_id):
            raise Http404
        after = read_count(request.headers.get("Last-Event-ID") or "0")
        if after is None or after > MAX_COUNT:
            return HttpResponseBadRequest("Last-Event-ID is not an offset.")
        try:
            Client().status(run_id)
        except RunNotFound:
            raise Http404 from None
        # Django would buffer an iterator of the other kind whole.
        if isinstance(request, ASGIRequest):
            events: Any = self._async_events(Reader(run_id, after, None))
        else:
            events = self._events(Reader(run_id, after, self.wsgi_timeout))
        return StreamingHttpResponse(events, content_type="text/event-stream", headers=_HEADERS)

    def _events(self, reader: "Reader") -> Iterator[bytes]:
        from .client.following import follow

        _disconnect()
        yield _OPENING
        with suppress(TimeoutError), closing(follow(reader, self.keep_alive)) as events:
            for event in events:
                yield _spell(event)
                if reader.patience < 0:  # a busy stream would never let the reader time out
                    return

    async def _async_events(self, reader: "Reader") -> AsyncIterator[bytes]:
        from .client.following import afollow

        await sync_to_async(_disconnect)()
        yield _OPENING
        async with aclosing(afollow(reader, self.keep_alive)) as events:
            async for event in events:
                yield _spell(event)


def _disconnect() -> None:
    """Only now, since middleware may use the database after the view. A test's connection has to stay."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


def _spell(event: StreamEvent | None) -> bytes:
    if event is None:
        return b":\n\n"
    # JSON in ASCII has no line break, so no value can end the event or forge another.
    data = json.dumps({"step": event.step, "attempt": event.attempt, "value": event.value})
    return f"id: {event.offset}\nevent: {event.kind}\ndata: {data}\n\n".encode()
