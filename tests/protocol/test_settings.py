from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app import FlowControl, StepSettings
from workflow_app.protocol import headers as h
from workflow_app.protocol.settings import (
    load_settings,
    parse_flow_control,
    read_configuration,
    read_settings,
    settings_headers,
    store_settings,
)

from .strategies import flow_controls, json_values, step_settings, text, unless_refused, words

OUR_ERRORS = r"must be|is not a|limits nothing|retry_delay takes|a day at most"
flow_values = words("parallelism=", "rate=", "period=", "1", "0", "20", "m", "s", ",", ", ", "=", "-", ".5")
any_headers = st.fixed_dictionaries(
    {},
    optional={
        h.FLOW_CONTROL_KEY: st.just("key") | text,
        h.FLOW_CONTROL_VALUE: flow_values,
        h.RETRIES: words("1", "99999999999", "-", " "),
        h.RETRY_DELAY: words("1", "retried", "*", " "),
    },
)


@pytest.mark.parametrize(
    "value",
    [
        "parallelism=2, rate=5, period=1m",
        "rate=5,parallelism=2,period=60",
        " period = 60s , rate = 5,parallelism=2,",
    ],
)
def test_every_spelling_of_the_same_limits_is_the_same_value(value):
    assert parse_flow_control("key", value) == FlowControl("key", 2, 5, timedelta(minutes=1))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("key",), "limits nothing"),
        (("user:7", 1), "not a valid flow-control key"),
        (("key", -1), "parallelism must be a whole number"),
        (("key", True), "parallelism must be a whole number"),
        (("key", 0, 1.5), "rate must be a whole number"),
        (("key", 0, 1, 1.5), "period must be whole seconds"),
        (("key", 0, 1, "8d"), "from 1 second to 7 days"),
    ],
)
def test_bad_limits_are_refused_by_name(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        FlowControl(*arguments)


def test_zero_retries_is_a_setting_and_a_blank_delay_is_none():
    assert StepSettings(retries=0)
    assert not StepSettings(retry_delay="  ")
    assert StepSettings(retries=0).over(StepSettings(retries=3, retry_delay="5")) == StepSettings(
        None, 0, "5"
    )


@given(step_settings)
def test_settings_survive_their_headers(settings):
    headers = settings_headers(settings)
    assert read_settings(headers) == read_configuration(headers) == settings
    assert load_settings(store_settings(settings)) == settings


@given(flow_controls)
def test_limits_survive_the_brokers_spelling(limits):
    value = f"parallelism={limits.parallelism},rate={limits.rate},period={limits.period}"
    assert parse_flow_control(limits.key, value) == limits


@given(any_headers)
def test_any_headers_give_settings_that_can_be_sent_on_or_our_error(headers):
    with unless_refused(OUR_ERRORS):
        settings = read_settings(headers)
        assert read_settings(h.check_headers(settings_headers(settings))) == settings


@given(any_headers)
def test_what_a_broker_reports_is_never_an_error(headers):
    configuration = read_configuration(headers)
    assert configuration.retries is None or configuration.retries >= 0


@given(json_values, json_values, json_values)
def test_any_arguments_give_settings_or_our_error(first, second, third):
    for make in (lambda: FlowControl("key", first, second, third), lambda: StepSettings(None, first, second)):
        with unless_refused(OUR_ERRORS):
            assert hash(make()) == hash(make())
