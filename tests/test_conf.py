from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured

from workflow_app.conf import conf


def test_without_settings_the_engine_is_the_broker(settings):
    del settings.WORKFLOW
    assert (conf.broker, conf.DATABASE, conf.RECORD, conf.LEASE) == ("embedded", "default", True, 30)


@pytest.mark.parametrize(
    ("given", "variable", "broker"),
    [
        ({}, "token", "qstash"),
        ({}, " \r\n", "embedded"),
        ({}, '""', "embedded"),
        ({"QSTASH_TOKEN": None}, "token", "qstash"),
        ({"QSTASH_TOKEN": ""}, "token", "embedded"),
        ({"BROKER": "embedded"}, "token", "embedded"),
        ({"BROKER": " QStash "}, "", "qstash"),
    ],
)
def test_the_broker_is_the_named_one_or_follows_the_token(settings, monkeypatch, given, variable, broker):
    settings.WORKFLOW = given
    monkeypatch.setenv("QSTASH_TOKEN", variable)
    assert conf.broker == broker


@pytest.mark.parametrize("spelling", ["{}", " {} ", "{}\r\n", '"{}"', "'{}' "])
def test_variables_are_read_as_env_files_leave_them(monkeypatch, spelling):
    variables = {
        "QSTASH_TOKEN": "dG9rZW4=",
        "QSTASH_URL": "https://qstash.test/v2/",
        "QSTASH_CURRENT_SIGNING_KEY": "sig_1",
        "QSTASH_NEXT_SIGNING_KEY": "sig_2",
        "UPSTASH_WORKFLOW_URL": "https://shop.test/prefix/",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, spelling.format(value))

    assert (conf.QSTASH_TOKEN, conf.signing_keys) == ("dG9rZW4=", ["sig_1", "sig_2"])
    assert (conf.QSTASH_URL, conf.base_url) == ("https://qstash.test", "https://shop.test/prefix")


def test_a_setting_wins_over_its_variable(settings, monkeypatch):
    monkeypatch.setenv("UPSTASH_WORKFLOW_URL", "https://variable.test")
    settings.WORKFLOW = {"BASE_URL": " https://setting.test/ "}
    assert conf.base_url == "https://setting.test"


@pytest.mark.parametrize("lease", [90, "90", "1m30s", timedelta(seconds=90)])
def test_a_duration_has_several_spellings(settings, lease):
    settings.WORKFLOW = {"LEASE": lease}
    assert conf.LEASE == 90


def test_only_the_engine_derives_a_signing_key(settings):
    [derived] = conf.signing_keys
    assert settings.SECRET_KEY not in derived
    settings.SECRET_KEY = "another"
    assert conf.signing_keys != [derived]
    settings.WORKFLOW = {"BROKER": "qstash"}
    assert conf.signing_keys == []


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("BROKER", "celery", "'qstash' or 'embedded'"),
        ("BASE_URL", "shop.test", "UPSTASH_WORKFLOW_URL.* must start with http"),
        ("BASE_URL", "https://shop.test/?a=1", "without a query"),
        ("BASE_URL", "https://shop.test:PORT", "not a full URL"),
        ("QSTASH_TOKEN", b"token", "text, not bytes"),
        ("RECORD", "false", "True or False"),
        ("DATABASE", "replica", "Choose from: default"),
        ("POOLERS", True, "map database aliases to 'transaction' or 'session'"),
        ("POOLERS", {"default": "statement"}, "'transaction' or 'session'"),
        ("POOLERS", {"replica": "session"}, "Choose from: default"),
        ("LEASE", 0, "longer than 0"),
        ("DELIVERY_TIMEOUT", "long", "not a duration"),
        ("MAX_STEPS", True, "whole number"),
        ("MAX_MESSAGE_SIZE", "10MB", "whole number"),
    ],
)
def test_a_bad_value_names_its_key_and_the_rule(settings, key, value, reason):
    settings.WORKFLOW = {key: value}
    with pytest.raises(ImproperlyConfigured, match=rf"WORKFLOW\['{key}'\].*{reason}"):
        getattr(conf, key)


def test_a_token_that_was_wrapped_is_refused_without_showing_it(monkeypatch):
    monkeypatch.setenv("QSTASH_TOKEN", "hunter\ntwo")
    with pytest.raises(ImproperlyConfigured, match="line break") as raised:
        _ = conf.QSTASH_TOKEN
    assert "hunter" not in str(raised.value)
