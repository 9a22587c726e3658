"""The view among a project's middleware and proxies."""

import pytest
from django.db import connection
from django.test import Client as Browser

from tests.behaviour.helpers import Work, one_step
from tests.support.qstash import SETTINGS, history, result, sign, to_bytes, upstash
from workflow_app import Client, WorkflowView


class OwnDispatch(WorkflowView):
    def dispatch(self, request, *args, **kwargs):
        return super().dispatch(request, *args, **kwargs)

    def workflow(self, context):
        context.run("depth", lambda: len(connection.atomic_blocks))


def test_the_view_opts_out_of_csrf_and_login_even_with_its_own_dispatch(qstash, routes, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    qstash.browser = Browser(enforce_csrf_checks=True)
    routes.serve(OwnDispatch, "flow")

    assert qstash.browser.get("/").url.startswith("/admin/login/")
    assert qstash.deliver().status_code == 200


def test_the_view_opts_out_of_atomic_requests(qstash, routes, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    routes.serve(OwnDispatch, "flow")

    qstash.deliver()

    assert qstash.messages[0].json["out"] == str(len(connection.atomic_blocks))


def test_the_view_opts_out_on_every_database(settings, monkeypatch):
    monkeypatch.setitem(settings.DATABASES, "replica", {})

    assert OwnDispatch.as_view()._non_atomic_requests == {"default", "replica"}


@pytest.mark.parametrize("script_name", [None, "/shop"], ids=["stripped", "script name"])
def test_behind_a_proxy_messages_go_to_the_public_url(qstash, work, settings, script_name):
    settings.WORKFLOW = {**SETTINGS, "BASE_URL": "https://public.example/shop/"}
    settings.FORCE_SCRIPT_NAME = script_name
    public = "https://public.example/shop/flows/flow/?tenant=a%20b&x=%C3%A9"
    headers = {"host": "localhost:8000", **upstash(signature=sign(public, to_bytes(history())))}

    qstash.deliver(path="/flows/flow/?tenant=a%20b&x=%C3%A9", headers=headers)
    Client().trigger("flow")

    step, start = qstash.messages
    assert step.target == step.headers["upstash-workflow-url"] == public
    assert start.target == "https://public.example/shop/flows/flow/"


def test_a_path_with_non_latin_text_is_signed_and_published_alike(qstash, routes):
    Client().trigger(one_step(routes, Work(), name="заказ"))

    qstash.deliver(path="/flows/%D0%B7%D0%B0%D0%BA%D0%B0%D0%B7/")

    start, step = qstash.messages
    assert start.target == step.target


def test_headers_stay_flat_although_a_cdn_adds_to_each_delivery(qstash, routes):
    routes.serve(lambda context: [context.run("work", Work()) for _ in range(9)], "flow")

    for done in range(5):
        headers = {"via": ", ".join(["1.1 cdn"] * (done + 1)), "x-tenant": "acme"}
        qstash.deliver(*(result(n + 1, "work") for n in range(done)), headers=headers)

    first = qstash.messages[0].headers
    assert [message.headers for message in qstash.messages] == [first] * 5
    assert [name for name in first if "forward" in name] == ["upstash-forward-upstash-workflow-sdk-version"]


def test_middleware_may_have_read_the_body(qstash, work, settings):
    settings.MIDDLEWARE = [f"{__name__}.reads_the_body"]

    assert (qstash.deliver().status_code, work.calls) == (200, 1)


def reads_the_body(get_response):
    return lambda request: request.body and get_response(request)
