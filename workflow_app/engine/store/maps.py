"""The queries of maps, which the end of each child pays for."""

from ...host.sql import SQL
from ...models import EngineMap, EngineMapItem


def find(sql: SQL, map_id: str, run_pk: str) -> EngineMap | None:
    """``None`` once the map has ended, or has moved to the run that resumes this one."""
    found = sql.select(EngineMap, "WHERE id = %s AND run = %s", map_id, run_pk)
    return found[0] if found else None


def of_runs(sql: SQL, run_pks: set[str]) -> list[EngineMap]:
    return sql.select(EngineMap, "WHERE run IN %s", run_pks)


def items(sql: SQL, ids: list[str], *fields: str) -> list[EngineMapItem]:
    """With only their ids and those fields."""
    return sql.select(EngineMapItem, "WHERE id IN %s", ids, only=("id", *fields)) if ids else []
