"""Encrypts with Fernet. The first of ``ENCRYPTION_KEYS`` encrypts, and any of them decrypts.

A value is encrypted into a JSON envelope. A text, such as a header or an error's message, is sealed: it
becomes ``[encrypted:<token>]``, which can also stand inside a longer text.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from ..conf import conf
from ..exceptions import DivergenceError, UnreadableValue
from ..protocol import headers as h
from ..protocol.answers import Answer
from ..protocol.options import RunOptions
from ..protocol.results import note_of_undoing

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

TOKEN = "gAAAAA[A-Za-z0-9_-]{90,}={0,2}"
ENVELOPE = rf'\{{"\$encrypted":"({TOKEN})"\}}'
# Replay opens every result anew, so the tokens up to this length are remembered.
KEPT_LENGTH = 2048

_BEFORE, _AFTER = b'{"$encrypted":"', b'"}'
_ENVELOPE = re.compile(ENVELOPE.encode())

MARK = "[encrypted:"
HIDDEN = "[encrypted]"

# Without keys, a plain text that looks sealed is stored with an equals sign in front.
_SEALED = re.compile(rf"(=*)\[encrypted:({TOKEN})\]")
# A sealed text inside a longer one, also if it was cut short
_ANYWHERE = re.compile(r"\[encrypted:(gAAAAA[A-Za-z0-9_=-]*)\]?")
# These errors quote none of the run's values, so their messages stay readable.
_READABLE_ERRORS = (UnreadableValue, DivergenceError)


def encrypt(data: bytes) -> bytes:
    return b"".join((_BEFORE, _fernet(conf.ENCRYPTION_KEYS).encrypt(data), _AFTER))


def decrypt(envelope: bytes, what: str) -> bytes:
    return _decrypt_token(envelope[len(_BEFORE) : -len(_AFTER)], what)


def is_envelope(data: bytes) -> bool:
    return _ENVELOPE.fullmatch(data) is not None


def _decrypt_token(token: bytes, what: str) -> bytes:
    if (data := _plaintext(token, conf.ENCRYPTION_KEYS)) is None:
        raise UnreadableValue(
            f"{what} is encrypted with a key that is not in WORKFLOW['ENCRYPTION_KEYS'], or is damaged. "
            "Add that key, and resume the run."
        ) from None
    return data


def _plaintext(token: bytes, keys: tuple[str, ...]) -> bytes | None:
    return (_remembered if len(token) <= KEPT_LENGTH else _open)(keys, token) if keys else None


def _open(keys: tuple[str, ...], token: bytes) -> bytes | None:
    from cryptography.fernet import InvalidToken

    try:
        return _fernet(keys).decrypt(token)
    except InvalidToken:
        return None


_remembered = lru_cache(maxsize=8192)(_open)


@lru_cache(maxsize=4)
def _fernet(keys: tuple[str, ...]) -> "MultiFernet":
    from cryptography.fernet import Fernet, MultiFernet

    return MultiFernet([Fernet(key) for key in keys])


def seal(text: str) -> str:
    if text and (keys := conf.ENCRYPTION_KEYS):
        return f"{MARK}{_fernet(keys).encrypt(text.encode(errors='surrogatepass')).decode()}]"
    return f"={text}" if _SEALED.fullmatch(text) else text


def unseal(text: str, what: str) -> str:
    if not (match := _SEALED.fullmatch(text)):
        return text
    return text[1:] if match[1] else _decrypt_token(match[2].encode(), what).decode(errors="surrogatepass")


def is_sealed(text: str) -> bool:
    return MARK in text and _SEALED.fullmatch(text) is not None


def reveal(text: str) -> str:
    """For people to read: each sealed part of the text is opened or, without its key, left out."""

    def opened(match: re.Match[str]) -> str:
        data = _plaintext(match[1].encode(), conf.ENCRYPTION_KEYS)
        return HIDDEN if data is None else data.decode(errors="surrogatepass")

    return _ANYWHERE.sub(opened, text) if MARK in text else text


def hide(text: str) -> str:
    return _ANYWHERE.sub(HIDDEN, text)


def comparable(text: str) -> str:
    """The text with its tokens opened by the newest key, since no two tokens of one value are alike."""
    keys = conf.ENCRYPTION_KEYS[:1]
    return re.sub(TOKEN, lambda match: repr(_plaintext(match[0].encode(), keys) or match[0]), text)


def seal_headers(headers: h.Headers) -> h.Headers:
    """The content type and a CDN's credentials stay readable, for the broker and the CDN."""
    return {
        name: value if name == h.CONTENT_TYPE or name in h.CDN_CREDENTIALS else seal(value)
        for name, value in headers.items()
    }


def open_headers(headers: h.Headers) -> h.Headers:
    return {name: unseal(value, f"The header {name!r}") for name, value in headers.items()}


def show_headers(headers: h.Headers) -> h.Headers:
    """If a key is missing, the headers stay sealed."""
    try:
        return open_headers(headers)
    except UnreadableValue:
        return headers


def seal_options(options: RunOptions) -> RunOptions:
    return replace(options, headers=seal_headers(options.headers)) if options.headers else options


def seal_error(message: str) -> str:
    """The note that a saga was undone stays readable: on QStash, ``resume`` must see it without a key."""
    if not conf.ENCRYPTION_KEYS:
        return message
    note = note_of_undoing(message)
    return seal(message.removesuffix(note)) + note


def seal_answer(answer: Answer, cause: BaseException | None) -> Answer:
    """An error's message and stack may quote any value. Its type and its step stay readable."""
    error = answer.error
    if not (error.stack and conf.ENCRYPTION_KEYS):
        return answer
    message = error.message if type(cause) in _READABLE_ERRORS else seal_error(error.message)
    return answer._replace(error=error._replace(message=message, stack=seal(error.stack)))
