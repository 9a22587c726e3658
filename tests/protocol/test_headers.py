import pytest
import requests
from hypothesis import example, given
from hypothesis import strategies as st

from workflow_app.protocol import headers as h

from .strategies import json_values, text, unless_refused, words


@example("\x1c1")
@given(text | words("1", "0", "9" * 10, " ", "-", "+", "_", "²", "٣"))
def test_any_text_gives_a_count_or_none(value):
    count = h.read_count(value)
    assert count is None or str(count) == (value.strip().lstrip("0") or "0")


@given(text)
def test_any_step_name_survives_a_header(name):
    quoted = h.quote_name(name)
    assert h.check_headers({"name": quoted}) == {"name": quoted}
    assert h.unquote_name(quoted) == name


@pytest.mark.parametrize("name", ["100%", "%ff", "plain name"])
def test_a_name_that_was_never_encoded_is_read_as_it_is(name):
    assert h.unquote_name(name) == name


@given(json_values | st.dictionaries(st.just("X-Name") | text, text | words("a", " ", "é"), max_size=2))
def test_anything_gives_headers_that_http_can_carry_or_our_error(headers):
    with unless_refused("[Hh]eader"):
        checked = h.check_headers(headers)
        assert dict(requests.Request("GET", "https://shop.test", checked).prepare().headers) == checked
        assert all(
            value.encode("latin-1").splitlines() in ([], [value.encode("latin-1")])
            for value in checked.values()
        )


def test_a_line_break_cannot_forge_a_header():
    with pytest.raises(ValueError, match="must be one line"):
        h.check_headers({"X-Order": "7\r\nUpstash-Retries: 99"})


def test_only_the_users_own_headers_are_theirs():
    others = ["host", "via", "cf-ray", "x-forwarded-for", "content-length", h.SIGNATURE]
    assert h.users_own(dict.fromkeys([*others, "x-tenant"], "1")) == {"x-tenant": "1"}


def test_a_callbacks_headers_come_back_apart_from_the_messages():
    own = {h.RETRIES: "2", **h.forwarding({"x-tenant": "1"})}
    headers = {h.RETRIES: "5", **h.nested(h.CALLBACK, own), **h.nested(h.FAILURE_CALLBACK, {h.RETRIES: "9"})}
    assert h.unnested(h.CALLBACK, headers) == own
    assert h.forwarded(headers) == {}
