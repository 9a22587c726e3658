import json

from django.test import Client

from workflow_app.conf import conf

from ...support.over_http import API_PATH, TOKEN


class Api:
    """Sends requests with the token. A body that is not bytes goes as JSON."""

    def __init__(self):
        self._client = Client(enforce_csrf_checks=True)

    def send(self, method, path, body=b"", headers=None, **environ):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {TOKEN}", **(headers or {})}
        url = f"{API_PATH}/v2/{path}"
        return self._client.generic(method, url, data, "application/json", headers=headers, **environ)

    def get(self, path, **options):
        return self.send("GET", path, **options)

    def post(self, path, body=b"", headers=None, **environ):
        return self.send("POST", path, body, headers, **environ)

    def delete(self, path, body=b""):
        return self.send("DELETE", path, body)


def error(response, status):
    """The message of a refusal in QStash's shape."""
    assert (response.status_code, list(response.json())) == (status, ["error"]), response.content
    return response.json()["error"]


def flow(name):
    return f"{conf.base_url}/flows/{name}/"
