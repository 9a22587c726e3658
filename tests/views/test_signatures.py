import time
from io import BytesIO

import jwt
import pytest

from tests.support.qstash import BASE_URL, CURRENT_KEY, NEXT_KEY, SETTINGS, history, sign, to_bytes, upstash

URL, BODY = f"{BASE_URL}/flows/flow/", to_bytes(history())


def signed(**changes):
    return sign(**{"url": URL, "data": BODY, **changes})


def claims():
    return jwt.decode(signed(), options={"verify_signature": False})


VALID = {
    "current key": signed,
    "next key": lambda: signed(key=NEXT_KEY),
    "digest without padding": lambda: signed(body=claims()["body"].rstrip("=")),
    "another query": lambda: signed(url=URL + "?tenant=acme"),
    "just expired": lambda: signed(exp=int(time.time()) - 1),
    "from a clock that is ahead": lambda: signed(iat=int(time.time()) + 2, nbf=int(time.time()) + 2),
}
INVALID = {
    "none": lambda: None,
    "no token": lambda: "not.a.token",
    "not ASCII": lambda: "é.é.é",
    "unknown key": lambda: signed(key="x" * 40),
    "unsigned": lambda: jwt.encode(claims(), None, "none"),
    "expired": lambda: signed(exp=int(time.time()) - 60),
    "never expires": lambda: signed(exp=None),
    "not yet valid": lambda: signed(nbf=int(time.time()) + 60),
    "another issuer": lambda: signed(iss="Someone"),
    "another body": lambda: signed(data=b"[]"),
    "no digest": lambda: signed(body=None),
    "no subject": lambda: signed(sub=None),
    "a third party's URL": lambda: signed(url="https://third.example/flows/flow/"),
    "another workflow's URL": lambda: signed(url=f"{BASE_URL}/flows/other/"),
    "the Host header's URL": lambda: signed(url="http://testserver/flows/flow/"),
}


@pytest.mark.parametrize("token", VALID)
def test_a_valid_signature_is_accepted(qstash, work, token):
    assert qstash.deliver(headers=upstash(signature=VALID[token]())).status_code == 200
    assert work.calls == 1


@pytest.mark.parametrize("token", INVALID)
def test_any_other_gets_401_without_a_stack(qstash, work, token):
    response = qstash.deliver(headers=upstash(signature=INVALID[token]()))

    assert (response.status_code, response.json().keys()) == (401, {"error", "message"})
    assert response["upstash-workflow-sdk-version"] == "1"
    assert CURRENT_KEY not in response.text
    assert (work.calls, qstash.requests) == (0, [])


@pytest.mark.parametrize(
    "kind",
    [
        {},
        upstash(workflow_is_failure="true"),
        upstash(workflow_callback="true"),
        upstash(workflow_unknown_sdk="true"),
    ],
)
def test_no_kind_of_unsigned_request_reaches_user_code(qstash, routes, kind):
    reached = []
    note = staticmethod(lambda *arguments: reached.append(arguments))
    routes.serve(reached.append, "flow", parse_payload=note, on_failure=note)

    assert qstash.post("/flows/flow/", {}, {**kind, **upstash(signature=None)}).status_code == 401
    assert reached == []


@pytest.mark.parametrize("broker", ["qstash", "embedded"])
@pytest.mark.parametrize("token", ["none", "unsigned"])
def test_missing_keys_never_mean_skip(qstash, work, settings, broker, token):
    settings.WORKFLOW = {**SETTINGS, "BROKER": broker, "CURRENT_SIGNING_KEY": "", "NEXT_SIGNING_KEY": ""}

    assert qstash.deliver(headers=upstash(signature=INVALID[token]())).status_code == 401
    assert work.calls == 0


def test_the_token_is_checked_before_the_body_is_read(qstash, work):
    stream = BytesIO(BODY)

    response = qstash.browser.generic(
        "POST",
        "/flows/flow/",
        BODY,
        headers=upstash(signature=INVALID["unknown key"]()),
        **{"wsgi.input": stream},
    )

    assert (response.status_code, stream.tell()) == (401, 0)


def test_only_post_is_allowed(qstash, work):
    assert qstash.browser.get("/flows/flow/").status_code == 405


@pytest.mark.parametrize(("missing", "named"), [("BASE_URL", "UPSTASH_WORKFLOW_URL"), ("QSTASH_TOKEN",) * 2])
def test_a_missing_setting_is_named_in_the_log_and_not_to_the_sender(
    qstash, work, settings, caplog, missing, named
):
    settings.WORKFLOW = {**SETTINGS, "BROKER": "qstash", missing: ""}

    response = qstash.deliver()

    assert (response.status_code, work.calls) == (500, 0)
    assert named in caplog.text
    assert named not in response.text
