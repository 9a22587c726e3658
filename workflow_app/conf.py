"""``settings.WORKFLOW``, read on access so that ``override_settings`` works."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.utils.crypto import salted_hmac

from .protocol.durations import to_seconds
from .protocol.names import check_url

T = TypeVar("T")

QSTASH = "qstash"
EMBEDDED = "embedded"
MEGABYTE = 1024 * 1024
REGIONS = ("EU_CENTRAL_1", "US_EAST_1")

# Stands in for BASE_URL on the embedded engine, which needs no address to reach its own project.
NO_BASE_URL = "http://embedded.invalid"


def given_settings() -> dict[str, Any]:
    given = getattr(settings, "WORKFLOW", {})
    if not isinstance(given, dict):
        raise ImproperlyConfigured(f"WORKFLOW must be a dict, not {type(given).__name__}.")
    return given


class Setting(Generic[T]):
    """One key of ``settings.WORKFLOW``: its parser, its default and its environment variable."""

    def __init__(self, parse: Callable[[Any], T], default: T, variable: str = "") -> None:
        self.parse = parse
        self.default = default
        self.variable = variable
        self._last: tuple[object, T] = None, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = name

    def __get__(self, instance: object, owner: type) -> T:
        value = given_settings().get(self.key)
        if value is None:
            return self.read(None, self.variable) if self.variable else self.default
        given, parsed = self._last
        if value is not given:
            parsed = self.read(value, self.variable)
            # A list could be changed in place, and an alias depends on another setting.
            if isinstance(value, str | int) and self.parse is not _alias:
                self._last = value, parsed
        return parsed

    def read(self, value: object, variable: str) -> T:
        if value is None and variable:
            value = read_variable(variable)
        if value is None:
            return self.default
        if isinstance(value, str) and not (value := value.strip()):
            return self.default
        try:
            return self.parse(value)
        except ValueError as error:
            source = f" (or {variable})" if variable else ""
            raise ImproperlyConfigured(f"WORKFLOW[{self.key!r}]{source}: {error}") from None


class RegionalSetting(Setting[str]):
    """Its variable has the region as a prefix, if there is a token with that prefix."""

    def __get__(self, instance: object, owner: type) -> str:
        return self.of(conf.QSTASH_REGION, given_settings().get(self.key))

    def of(self, region: str, given: object = None) -> str:
        if not has_token(region):
            return self.read(given, self.variable)
        variable = f"{region}_{self.variable}"
        if self.key == "QSTASH_URL" and not (given or read_variable(variable)):
            return f"https://qstash-{region.lower().replace('_', '-')}.upstash.io"
        return self.read(given, variable)


class Account(NamedTuple):
    """QStash in one region. Regions share nothing."""

    url: str
    token: str
    signing_keys: list[str]


def read_variable(name: str) -> str:
    # `docker run --env-file` keeps the quotes that other readers of such a file remove.
    return os.environ.get(name, "").strip().strip("\"'").strip()


def has_token(region: str) -> bool:
    return bool(region and read_variable(f"{region}_QSTASH_TOKEN"))


def region_name(text: str) -> str:
    """A delivery spells it US-EAST-1, and a variable US_EAST_1."""
    return text.strip().upper().replace("-", "_")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"It must be text, not {type(value).__name__}.")
    return value


def _token(value: object) -> str:
    # It travels in a header. The message leaves the secret out.
    if not re.fullmatch("[!-~]+", token := _text(value)):
        raise ValueError("It has a space, a line break or a character outside ASCII in it. Copy it again.")
    return token


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"It must be True or False, not {value!r}.")
    return value


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"It must be a whole number above 0, not {value!r}.")
    return value


def _duration(value: Any) -> float:
    if seconds := to_seconds(value):
        return seconds
    raise ValueError("It must be longer than 0 seconds.")


def _base_url(value: object) -> str:
    url = check_url(_text(value))
    if urlsplit(url).query or urlsplit(url).fragment:
        raise ValueError(f"{url!r} must end with its host or path, without a query or a fragment.")
    return url.rstrip("/")


def _api_url(value: object) -> str:
    return _base_url(value).removesuffix("/v2")  # as QStash's own examples spell it


def _broker(value: object) -> str:
    if (name := str(value).lower()) not in (QSTASH, EMBEDDED):
        raise ValueError(f"It must be {QSTASH!r} or {EMBEDDED!r}, not {value!r}.")
    return name


def _region(value: object) -> str:
    return region_name(_text(value))


def _alias(value: object) -> str:
    if _text(value) not in settings.DATABASES:
        raise ValueError(f"{value!r} is not in DATABASES. Choose from: {', '.join(settings.DATABASES)}.")
    return str(value)


def _poolers(value: object) -> dict[str, str]:
    if not (isinstance(value, dict) and all(mode in ("transaction", "session") for mode in value.values())):
        raise ValueError(f"It must map database aliases to 'transaction' or 'session', not be {value!r}.")
    return {_alias(alias): mode for alias, mode in value.items()}


def _paths(value: object) -> tuple[str, ...]:
    if not (isinstance(value, list | tuple) and all(isinstance(each, str) for each in value)):
        raise ValueError(f"It must be a list of dotted paths, not {value!r}.")
    return tuple(value)


def _fernet_keys(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"It must be a list of keys, newest first, not {type(value).__name__}.")
    keys = tuple((key.decode("latin-1") if isinstance(key, bytes) else str(key)).strip() for key in value)
    for number, key in enumerate(keys, 1):
        if not _FERNET_KEY.fullmatch(key):  # the message leaves the secret out
            raise ValueError(f"Key {number} is no Fernet key. Make one with Fernet.generate_key().")
    return keys


_FERNET_KEY = re.compile("[A-Za-z0-9_+/-]{43}=")
_ACCOUNT_KEYS = ("QSTASH_URL", "QSTASH_TOKEN", "CURRENT_SIGNING_KEY", "NEXT_SIGNING_KEY")


class Conf:
    BROKER = Setting(_broker, "")
    QSTASH_REGION = Setting(_region, "", "QSTASH_REGION")
    QSTASH_URL = RegionalSetting(_api_url, "https://qstash.upstash.io", "QSTASH_URL")
    QSTASH_TOKEN = RegionalSetting(_token, "", "QSTASH_TOKEN")
    CURRENT_SIGNING_KEY = RegionalSetting(_text, "", "QSTASH_CURRENT_SIGNING_KEY")
    NEXT_SIGNING_KEY = RegionalSetting(_text, "", "QSTASH_NEXT_SIGNING_KEY")
    BASE_URL = Setting(_base_url, "", "UPSTASH_WORKFLOW_URL")
    STRICT_STEP_SETTINGS = Setting(_flag, False)
    DATABASE = Setting(_alias, "default")
    POOLERS = Setting[dict[str, str]](_poolers, {})
    ALWAYS_REPLAY = Setting(_flag, False)
    EAGER = Setting(_flag, False)
    RECORD = Setting(_flag, True)
    KEEP = Setting[float | None](_duration, None)
    LEASE = Setting(_duration, 30.0)
    DELIVERY_TIMEOUT = Setting(_duration, 900.0)
    API_TOKEN = Setting(_token, "")
    MAX_MESSAGE_SIZE = Setting(_count, 10 * MEGABYTE)
    MAX_HISTORY_SIZE = Setting(_count, 64 * MEGABYTE)
    MAX_STEPS = Setting(_count, 10_000)
    ENCRYPTION_KEYS = Setting[tuple[str, ...]](_fernet_keys, ())
    LARGE_VALUE_STORAGE = Setting(_text, "")
    LARGE_VALUE_SIZE = Setting(_count, 256 * 1024)
    MAX_VALUE_SIZE = Setting(_count, 256 * MEGABYTE)
    MIDDLEWARE = Setting[tuple[str, ...]](_paths, ())

    _forced_broker = ""

    @property
    def broker(self) -> str:
        return self._forced_broker or (EMBEDDED if self.EAGER else self.configured_broker)

    @property
    def configured_broker(self) -> str:
        if broker := self.BROKER:
            return broker
        # With a token for the wrong region, an error is better than a silent change of broker.
        has_other = (
            self.QSTASH_REGION and given_settings().get("QSTASH_TOKEN") is None and self.other_accounts
        )
        return QSTASH if self.QSTASH_TOKEN or has_other else EMBEDDED

    def account(self, region: str = "") -> Account:
        """That of the region which a delivery names. For none, or an unknown one, that of QSTASH_REGION."""
        other = self.other_accounts.get(region_name(region)) if region and self.broker == QSTASH else None
        return other or Account(self.QSTASH_URL, self.QSTASH_TOKEN, self.signing_keys)

    @property
    def other_accounts(self) -> dict[str, Account]:
        """Those beside QSTASH_REGION's. A region without a token of its own has the plain variables."""
        accounts = {}
        for region in REGIONS if self.QSTASH_REGION else ():
            url, token, *keys = (vars(Conf)[key].of(region) for key in _ACCOUNT_KEYS)
            if region != self.QSTASH_REGION and token not in ("", self.QSTASH_TOKEN):
                accounts[region] = Account(url, token, [key for key in keys if key])
        return accounts

    @contextmanager
    def forcing_embedded(self) -> Iterator[None]:
        """For the test kit. An override of the settings would be undone by the test's own."""
        previous, self._forced_broker = self._forced_broker, EMBEDDED
        try:
            yield
        finally:
            self._forced_broker = previous

    @contextmanager
    def cached(self) -> Iterator[None]:
        """For a worker, which would read them dozens of times for each step. An override ends it."""
        vars(self).update({key: getattr(self, key) for key in KEYS})
        setting_changed.connect(self._forget)
        try:
            yield
        finally:
            self._forget()

    def _forget(self, **_: Any) -> None:
        for key in KEYS:
            vars(self).pop(key, None)

    @property
    def base_url(self) -> str:
        if url := self.BASE_URL:
            return url
        if self.broker == EMBEDDED:
            return NO_BASE_URL
        raise ImproperlyConfigured(
            "QStash needs this project's public address: set WORKFLOW['BASE_URL'] or UPSTASH_WORKFLOW_URL."
        )

    @property
    def signing_keys(self) -> list[str]:
        """The keys that a request may be signed with. The engine signs with the first."""
        keys = [key for key in (self.CURRENT_SIGNING_KEY, self.NEXT_SIGNING_KEY) if key]
        if keys or self.broker == QSTASH:
            return keys
        return [salted_hmac("workflow_app.signing_key", "", algorithm="sha256").hexdigest()]


conf = Conf()
KEYS = [name for name, value in vars(Conf).items() if isinstance(value, Setting)]
