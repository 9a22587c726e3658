import pytest

from workflow_app import NonRetryableError

from ...support.over_http import TOKEN
from .support import Api


@pytest.fixture
def api(site):
    site.configure(API_TOKEN=TOKEN)

    @site.serve
    def echo(context):
        return context.run("echo", lambda: context.request_payload)

    @site.serve
    def waiting(context):
        return context.wait_for_event("wait", context.request_payload or "go", timeout="1h").event_data

    return Api()


@pytest.fixture
def broken(site):
    """A workflow whose second step fails until ``broken.mended`` is set."""

    def charge():
        if not view.mended:
            raise NonRetryableError("declined")

    def workflow(context):
        context.run("reserve", lambda: view.reserved.append(context.request_payload))
        context.run("charge", charge)
        return context.retries

    view = site.serve(workflow, "broken", mended=False, reserved=[])
    return view
