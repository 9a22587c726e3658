"""System checks of the libraries and the types that values need."""

from collections.abc import Iterator
from importlib.util import find_spec

from django.conf import settings
from django.core.checks import CheckMessage, Error
from django.core.files.storage import InvalidStorageError

from ..conf import conf
from ..exceptions import UsageError
from ..host import targets
from . import files, types


def check_values() -> Iterator[CheckMessage]:
    if conf.ENCRYPTION_KEYS and not find_spec("cryptography"):
        hint = 'pip install "django-workflow-app[encryption]"'
        yield Error(
            "WORKFLOW['ENCRYPTION_KEYS'] needs the library cryptography.", hint, id="workflow_app.E040"
        )
    for endpoint in targets.endpoints() if getattr(settings, "ROOT_URLCONF", None) else []:
        for name in ("payload_type", "result_type"):
            yield from _check_type(name, endpoint)
    try:
        if conf.LARGE_VALUE_STORAGE:
            files.storage()
    except InvalidStorageError as error:
        hint = "Name an entry of STORAGES, and install the library of its backend."
        yield Error(f"WORKFLOW['LARGE_VALUE_STORAGE']: {error}", hint, id="workflow_app.E043")
    if conf.LARGE_VALUE_STORAGE and conf.LARGE_VALUE_SIZE > conf.MAX_MESSAGE_SIZE // 2:
        hint = "Keep it at or below half of MAX_MESSAGE_SIZE."
        message = "WORKFLOW['LARGE_VALUE_SIZE'] is so high that a value below it may not fit in a message."
        yield Error(message, hint, id="workflow_app.E044")


def _check_type(name: str, endpoint: targets.Endpoint) -> Iterator[CheckMessage]:
    if (declared := endpoint.attribute(name)) is None:
        return
    if not find_spec("pydantic"):
        yield Error(
            f"Its {name} needs the library pydantic.",
            types.INSTALL,
            endpoint.dotted_path,
            "workflow_app.E041",
        )
        return
    try:
        types.of(declared)
    except UsageError as error:
        yield Error(f"Its {name} is not valid: {error}", None, endpoint.dotted_path, "workflow_app.E042")
