"""What the app's models share: their database, and two ways to keep a value as text."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from django.db import models

from ..conf import conf
from ..host.database import connection
from ..protocol.settings import StepSettings, load_settings, store_settings
from ..protocol.values import loads

if TYPE_CHECKING:
    from typing_extensions import Self

    _TextField = models.TextField[Any, Any]
else:
    _TextField = models.TextField

M = TypeVar("M", bound=models.Model)


class AppManager(models.Manager[M]):
    """Queries ``WORKFLOW["DATABASE"]``, whatever the routers say: a replica would be behind."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or conf.DATABASE)

    def upsert(self, rows: Sequence[M], fields: Sequence[str]) -> None:
        """Insert the rows in one statement. Where the primary key is taken, write only those fields."""
        # MariaDB and MySQL find the key by themselves.
        key = ["pk"] if connection().features.supports_update_conflicts_with_target else None
        self.bulk_create(rows, update_conflicts=True, update_fields=fields, unique_fields=key)


class AppModel(models.Model):
    objects: ClassVar["AppManager[Self]"] = AppManager()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions: ClassVar[Sequence[str]] = ()


class JSONText(_TextField):
    """JSON in a text column. PostgreSQL's ``jsonb`` would refuse NUL and lone surrogates."""

    # Tells django-stubs that it takes and gives more than text
    _pyi_private_set_type: Any
    _pyi_private_get_type: Any

    _encode = json.JSONEncoder(separators=(",", ":")).encode

    def get_prep_value(self, value: Any) -> str | None:
        if value is None:
            return None
        return JSONText._encode(value) if value or not isinstance(value, dict | list) else repr(value)

    def load_all(self, texts: Iterable[str | None]) -> Iterable[Any]:
        """A batch's values, with one call of the parser."""
        values: list[Any] = loads(f"[{','.join([text or 'null' for text in texts])}]")
        return values

    def from_db_value(self, value: str | None, *_: object) -> Any:
        return None if value is None else loads(value)

    def to_python(self, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    def value_to_string(self, obj: models.Model) -> str:
        return self.get_prep_value(self.value_from_object(obj)) or "null"


class SettingsText(JSONText):
    """``StepSettings``, whole."""

    def get_prep_value(self, value: StepSettings) -> str:
        return write_settings(value)

    def load_all(self, texts: Iterable[Any]) -> Iterable[StepSettings]:
        return map(read_settings, texts)

    def from_db_value(self, value: str | None, *_: object) -> StepSettings | None:
        return None if value is None else read_settings(value)

    def to_python(self, value: Any) -> Any:
        return read_settings(value) if isinstance(value, str) else value


@lru_cache(maxsize=1024)
def write_settings(settings: StepSettings) -> str:
    return json.dumps(store_settings(settings), separators=(",", ":"))


@lru_cache(maxsize=1024)
def read_settings(text: str) -> StepSettings:
    return load_settings(json.loads(text))
