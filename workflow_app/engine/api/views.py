"""What every operation of the API has in common: the token, the request's parts, and errors."""

import logging
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, UnreadablePostError
from django.utils.crypto import constant_time_compare
from django.utils.encoding import iri_to_uri

from ...conf import conf
from ...exceptions import BrokerError
from ...host.machine_views import machine_view, read_body
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import QUOTA_EXCEEDED

TOKEN_PARAMETER = "qstash_token"
MAX_ADDRESS_LENGTH = 64 * 1024

_SINGLE_FILTERS = ("workflowRunId", "workflowCreatedAt", "fromDate", "toDate")
_CONTROL = re.compile("[\x00-\x1f\x7f]")
_MERGED_SLASHES = re.compile("^(https?:)/(?!/)")


logger = logging.getLogger("workflow_app")

Operation = Callable[..., HttpResponse]


def check_address(request: HttpRequest) -> None:
    """Ids and filters go on to the database, which may not be able to hold a control character."""
    if len(request.path) + len(_query(request)) > MAX_ADDRESS_LENGTH:
        raise BrokerError(f"The URL is longer than {MAX_ADDRESS_LENGTH:,} characters.", 414)
    if _CONTROL.search(request.path):
        raise ValueError("The URL's path holds a control character.")


def read_query(request: HttpRequest) -> dict[str, list[str]]:
    # request.GET would raise Django's own error past DATA_UPLOAD_MAX_NUMBER_FIELDS.
    return parse_qs(_query(request), keep_blank_values=True)


def read_filters(request: HttpRequest, *ignored: str) -> dict[str, list[str]]:
    """A listing's filters. ``ignored`` names the parameters that select nothing."""
    # Without filters, a request whose ids are in its body would apply to every run.
    if read_content(request).strip() not in (b"", b"{}"):
        raise ValueError("This operation takes no body. Put the ids or filters in the URL's query.")
    if _CONTROL.search(unquote(_query(request))):
        raise ValueError("The URL's query holds a control character.")
    filters = {
        name: given for name, given in read_query(request).items() if name not in (TOKEN_PARAMETER, *ignored)
    }
    for name in _SINGLE_FILTERS:
        if len(h.read_list(",".join(filters.get(name, [])))) > 1:
            raise ValueError(f"{name} takes one value, as on QStash. Send a request for each.")
    return filters


def read_headers(request: HttpRequest) -> h.Headers:
    """The headers that configure a message. The token is not among them."""
    return message_headers(dict(request.headers))


def message_headers(given: h.Headers) -> h.Headers:
    return h.check_headers(
        {name: value for name, value in given.items() if name.lower().startswith((h.PREFIX, h.CONTENT_TYPE))}
    )


def read_content(request: HttpRequest, limit: int | None = None, status: int = QUOTA_EXCEEDED) -> bytes:
    """The whole body. One above ``limit``, by default that of a message, is refused with ``status``."""
    limit = conf.MAX_MESSAGE_SIZE if limit is None else limit
    try:
        body = read_body(request, limit)
    except UnreadablePostError:
        raise BrokerError("The body was cut off.", 400) from None
    if body is None:
        raise BrokerError(f"The body is above the limit of {limit:,} bytes (see MAX_MESSAGE_SIZE).", status)
    if len(body) < (h.read_count(request.headers.get("content-length")) or 0):
        raise BrokerError("The body was cut off.", 400)
    # Under WSGI, Django reads a chunked body as an empty one.
    if not body and "chunked" in request.headers.get("transfer-encoding", "").lower():
        raise BrokerError("A chunked body cannot be read. Send it with a Content-Length.", 411)
    return body


def read_destination(request: HttpRequest, url: str) -> str:
    """The URL that ends the path, with the request's query, spelled as the sender spelled it."""
    parts = [part for part in _query(request).split("&") if part.partition("=")[0] != TOKEN_PARAMETER]
    query = iri_to_uri("&".join(parts))
    # A proxy may have merged the slashes after the scheme.
    return _MERGED_SLASHES.sub(r"\1//", _as_sent(request, url)) + (f"?{query}" if query else "")


def _as_sent(request: HttpRequest, url: str) -> str:
    """Django decodes the path, so that %2F looks like a slash. Most servers keep the original too."""
    raw: str = request.META.get("RAW_URI") or request.META.get("REQUEST_URI") or ""
    original = re.search("/(https?:/[^?]*)", raw)
    if original and unquote(original[1]) == url:
        return iri_to_uri(original[1])
    return quote(url, safe="/:@!$&'()*+,;=[]")


def _query(request: HttpRequest) -> str:
    return str(request.META.get("QUERY_STRING", ""))


def reply(value: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(values.dumps(value), status=status, content_type=h.JSON)


def refusal(error: BrokerError) -> HttpResponse:
    return reply({"error": str(error)}, error.status or 400)


def resource(**operations: Operation) -> Operation:
    """A view that gives each method to its operation, once the sender has shown the token."""

    @machine_view
    def view(request: HttpRequest, **arguments: str) -> HttpResponse:
        try:
            _check_token(request)
            check_address(request)
            return operations.get(request.method or "", _unsupported)(request, **arguments)
        except BrokerError as error:
            return refusal(error)
        except ValueError as error:
            return refusal(BrokerError(str(error), 400))
        except (InterfaceError, OperationalError):
            logger.exception("The engine's API cannot use its database.")
            return refusal(BrokerError("The engine's database is not available. Try again.", 503))

    return view


def _check_token(request: HttpRequest) -> None:
    if not conf.API_TOKEN:
        raise BrokerError("The engine's API is off. Set WORKFLOW['API_TOKEN'] to turn it on.", 404)
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = read_query(request).get(TOKEN_PARAMETER, [""])[0]
    if not constant_time_compare(token.strip(), conf.API_TOKEN):
        raise BrokerError("The token is missing or wrong. Send 'Authorization: Bearer <API_TOKEN>'.", 401)


def _unsupported(request: HttpRequest, **arguments: str) -> HttpResponse:
    raise BrokerError(
        f"{request.method} {request.path:.200} is unsupported: "
        "the embedded engine has only the part of QStash's API that workflows use.",
        404,
    )
