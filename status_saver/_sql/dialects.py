"""How SQLite and Postgres differ, as far as our queries are concerned."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

Statement = tuple[str, Sequence[object]]
Values = Collection[str] | Collection[int]


class Dialect(Protocol):
    param: str
    """The placeholder for a parameter."""
    writes_table: str
    value_column: str
    """The column of `writes_table` that has the serialized value."""
    python_order: str
    """The collation that sorts text as Python does."""
    savers_order: str
    """The collation of the saver's tables. Their keys serve no comparison in any other."""
    skip_locked: str
    no_blob: str
    """NULL, with the type of `value_column`."""

    def is_one_of(self, column: str, values: Values) -> Statement:
        """A condition, and its parameters."""

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        """The condition that the saver's own `list(filter=...)` would use. It may be empty."""

    def load_metadata(self, stored: Any) -> Any: ...


# The saver stores NaN and Infinity as Python writes them, which is not JSON. One such thread would
# make a query fail for all.
_METADATA = "CAST(metadata AS TEXT)"
_WITH_NULLS = functools.reduce(
    lambda sql, pair: f"replace({sql}, '{pair[0]}{pair[1]}', '{pair[0]}null')",
    itertools.product((": ", ", ", "["), ("NaN", "Infinity", "-Infinity")),
    _METADATA,
)
_VALID_METADATA = f"CASE WHEN json_valid({_METADATA}) THEN {_METADATA} ELSE {_WITH_NULLS} END"


class Sqlite:
    param = "?"
    writes_table = "writes"
    value_column = "value"
    python_order = ""
    savers_order = ""
    skip_locked = ""
    no_blob = "NULL"

    def is_one_of(self, column: str, values: Values) -> Statement:
        # SQLite's JSON cuts a string off at a NUL, so such a string is a parameter of its own.
        with_nul = [value for value in values if isinstance(value, str) and "\0" in value]
        others = json.dumps([value for value in values if value not in with_nul])
        more = " UNION ALL SELECT ?" * len(with_nul)
        return f"({column} IN (SELECT value FROM json_each(?){more}))", [others, *with_nul]

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        from langgraph.checkpoint.sqlite.utils import search_where

        where, values = search_where(None, dict(filter))
        return where.removeprefix("WHERE ").replace(_METADATA, _VALID_METADATA), values

    def load_metadata(self, stored: Any) -> Any:
        return json.loads(stored or "{}")


class Postgres:
    param = "%s"
    writes_table = "checkpoint_writes"
    value_column = "blob"
    python_order = 'COLLATE "C"'
    savers_order = 'COLLATE "default"'
    skip_locked = "FOR UPDATE SKIP LOCKED"
    no_blob = "NULL::bytea"

    def is_one_of(self, column: str, values: Values) -> Statement:
        # With `= ANY(...)`, a prepared statement may compare every row with every value.
        kind = "bigint" if isinstance(next(iter(values), ""), int) else "text"
        return f"({column} IN (SELECT unnest(%s::{kind}[])))", [list(values)]

    def metadata_matches(self, filter: Mapping[str, Any]) -> Statement:
        required = without_nones(filter)
        return ("metadata @> %s::jsonb", [json.dumps(required)]) if required else ("", [])

    def load_metadata(self, stored: Any) -> Any:
        return stored


SQLITE: Dialect = Sqlite()
POSTGRES: Dialect = Postgres()


def without_nones(filter: Mapping[str, Any]) -> dict[str, Any]:
    """Savers disagree on whether None matches a missing key, so the caller checks those keys."""
    return {key: value for key, value in filter.items() if value is not None}
