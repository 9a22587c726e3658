"""Receives a third party's request to a webhook's URL."""

from django.http import HttpRequest, JsonResponse

from ...conf import conf
from ...endpoints import machine_endpoint, read_body
from ...exceptions import BrokerError
from ...protocol import values
from ...protocol.history import to_base64
from .. import webhooks
from ..broker import Engine


@machine_endpoint
def webhook(request: HttpRequest, owner: str, run_id: str, event_id: str) -> JsonResponse:
    if run_id != values.printable(run_id) or not webhooks.exists(run_id, event_id):
        return JsonResponse({"error": "No live run has this webhook."}, status=404)
    # The body is put in base64 twice on its way, and must then still fit in a message.
    limit = conf.MAX_MESSAGE_SIZE // 2
    body = read_body(request, limit)
    if body is None:
        return JsonResponse({"error": f"A webhook takes a body of up to {limit:,} bytes."}, status=413)
    data = {
        "method": request.method,
        "header": {name: [value] for name, value in request.headers.items()},
        "body": to_base64(body),
        "proto": request.scheme,
        "host": request.headers.get("host", ""),
        "url": request.get_full_path(),
    }
    try:
        Engine().notify(event_id, values.dumps(data).encode(), run_id)
    except BrokerError as error:
        return JsonResponse({"error": str(error)}, status=429)
    return JsonResponse({})
