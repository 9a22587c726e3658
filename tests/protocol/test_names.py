from urllib.parse import urlsplit

import pytest
from hypothesis import given

from workflow_app.protocol.names import check_event_id, check_labels, check_step_name, check_url, full_run_id

from .strategies import json_values, unless_refused, words


def test_a_run_ids_prefix_is_optional():
    assert full_run_id("order-7") == full_run_id("wfr_order-7") == "wfr_order-7"


@pytest.mark.parametrize("run_id", ["", "wfr_", "order:7", "order 7", "order\n", "заказ", 7.0, True, b"7"])
def test_a_run_id_that_qstash_would_refuse_is_refused(run_id):
    with pytest.raises(ValueError, match="is not a valid run id"):
        full_run_id(run_id)


def test_labels_are_one_or_many_without_repeats():
    assert [check_labels(label) for label in (None, "a", ("a", "b", "a"))] == [[], ["a"], ["a", "b"]]


@pytest.mark.parametrize("event_id", ["", "..", " ", "a\x00", "\ud800"])
def test_an_event_id_that_no_path_can_carry_is_refused(event_id):
    with pytest.raises(ValueError, match="is not a valid event id"):
        check_event_id(event_id)


@pytest.mark.parametrize("url", ["http://[::1]:8000/a", "HTTPS://shop.test", "https://u:p@пример.test/a b?c"])
def test_a_full_url_is_taken(url):
    assert check_url(url) == url


@pytest.mark.parametrize(
    "url",
    [
        "/a",
        "shop.test",
        "ftp://shop.test",
        "http://",
        " http://a",
        "http://a b/",
        "http://a:x/",
        "http://[::1",
    ],
)
def test_a_url_that_cannot_be_requested_is_refused(url):
    with pytest.raises(ValueError, match="is not a full URL"):
        check_url(url)


@given(words("a", ".", ":", "80", "[", "]", "@", "/", "#", " ", "℀").map("http://{}".format))
def test_any_address_gives_a_url_with_a_host_or_our_error(url):
    with unless_refused("is not a full URL"):
        parts = urlsplit(check_url(url))
        assert parts.hostname
        assert parts.port is None or parts.port > 0


@given(json_values)
def test_anything_gives_a_name_or_our_error(value):
    for check in (full_run_id, check_labels, check_event_id, check_step_name):
        with unless_refused("1 to 200"):
            name = check(value)
            assert check(name) == name
