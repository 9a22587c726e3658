import time

import jwt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jwt.utils import base64url_encode

from workflow_app.exceptions import SignatureError
from workflow_app.protocol.signatures import sign, verify_body, verify_token

from .strategies import damaged, text, to_json

CURRENT, NEXT, OTHER = KEYS = [f"sig_{name * 64}" for name in "abc"]
URL = "https://shop.test/checkout/"


def verify(token, body=b"7", url=URL):
    verify_body(verify_token(token, [CURRENT, NEXT], url), body)
    return True


def claims(**changes):
    return {**jwt.decode(sign(CURRENT, URL, b"7"), options={"verify_signature": False}), **changes}


@given(st.sampled_from([CURRENT, NEXT]), st.binary(), st.binary())
def test_a_signature_by_either_key_holds_for_its_own_body_alone(key, body, other):
    token = sign(key, URL, body)
    assert verify(token, body)
    with pytest.raises(SignatureError, match="not the one that was signed"):
        verify(token, body + other + b" ")


def test_qstashs_own_spelling_of_the_claims_is_taken():
    token = jwt.encode(claims(aud="", nbf=-62135596800, body=claims()["body"].rstrip("=")), CURRENT)
    assert verify(token, url=f"{URL}?tenant=1")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        (lambda: {"exp": time.time() - 60}, "expired"),
        (lambda: {"nbf": time.time() + 60}, "not yet valid"),
        (lambda: {"iss": "Someone"}, "issuer"),
        (lambda: {"sub": "https://carrier.test/"}, "signed for https://carrier.test/"),
        (lambda: {"exp": None}, "exp"),
        (lambda: {"body": None}, "body"),
    ],
)
def test_a_token_with_a_wrong_claim_is_refused(changes, complaint):
    with pytest.raises(SignatureError, match=complaint):
        verify(jwt.encode(claims(**changes()), CURRENT))


@pytest.mark.parametrize(("key", "algorithm"), [(OTHER, "HS256"), (CURRENT, "HS512"), (None, "none")])
def test_another_key_or_algorithm_is_refused(key, algorithm):
    with pytest.raises(SignatureError):
        verify(jwt.encode(claims(), key, algorithm))


def test_having_no_keys_refuses_everything():
    with pytest.raises(SignatureError, match="matches no signing key"):
        verify_token(sign(CURRENT, URL, b""), [], URL)


@given(text | damaged({"alg": "HS256", "typ": "JWT", "kid": "a", "crit": [], "b64": True}))
def test_any_forgery_gives_our_error(forgery):
    if isinstance(forgery, dict):
        parts = [to_json(forgery), to_json(claims()), b"signature"]
        forgery = b".".join(map(base64url_encode, parts)).decode()
    with pytest.raises(SignatureError):
        verify(forgery)


@given(damaged(claims(iat=0, nbf=0, exp=2**40)))
def test_any_signed_claims_give_a_verdict(fields):
    try:
        verify(jwt.PyJWS().encode(to_json(fields), CURRENT))
    except SignatureError:
        return
    assert (fields["iss"], fields["sub"]) == ("Upstash", URL)
