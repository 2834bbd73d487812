"""Reads stored values without importing or calling anything that they name."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ormsgpack  # langgraph-checkpoint requires it
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Interrupt, Send

from .. import read_task_statuses
from .text import CommandError

KEY_VARIABLE = "LANGGRAPH_AES_KEY"
_OBJECT_CODES = range(6)  # the extension types that hold (module, class name, fields, ...)
_ARRAY_CODE = 6


class UnreadableError(Exception):
    """Says why a value cannot be read, without quoting it."""


class PlainSerializer(SerializerProtocol):
    """Gives each object as its fields, for printing."""

    def __init__(self) -> None:
        self._encrypted: Any = None
        if os.environ.get(KEY_VARIABLE):
            try:
                self._encrypted = EncryptedSerializer.from_pycryptodome_aes()
            except ImportError as error:
                raise CommandError.not_installed("cli", error) from None
            except ValueError:
                raise CommandError(f"{KEY_VARIABLE} must be 16, 24 or 32 bytes long.") from None

    def with_opaque_objects(self) -> SerializerProtocol:
        """A serializer that loads each object as its bytes, and so can store it unchanged."""
        return _OpaqueSerializer(self)

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        raise NotImplementedError("What this serializer loads has lost its classes.")

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return self._decode(*self.decrypted(data))

    def _decode(self, kind: str, raw: bytes) -> Any:
        if kind == "msgpack":
            return _unpack(raw, _fields)
        if kind == "json":
            return json.loads(raw)
        if kind in ("null", "bytes", "bytearray"):
            return None if kind == "null" else raw
        raise UnreadableError(f"it holds a value stored as {kind!r}, which the command never opens")

    # langgraph-checkpoint 2 takes a serializer without these for one of an older kind.
    dumps = dumps_typed
    loads = dumps_typed

    def encrypted(self, data: tuple[str, bytes]) -> tuple[str, bytes]:
        cipher, raw = self._encrypted.cipher.encrypt(data[1])
        return f"{data[0]}+{cipher}", raw

    def decrypted(self, data: tuple[str, bytes]) -> tuple[str, bytes]:
        kind, _, cipher = data[0].partition("+")
        if not cipher:
            return data
        if self._encrypted is None:
            raise UnreadableError(f"its rows are encrypted; set {KEY_VARIABLE} to open them")
        try:
            return kind, self._encrypted.cipher.decrypt(cipher, data[1])
        except (ValueError, AssertionError):
            raise UnreadableError(f"its rows are encrypted, and not with {KEY_VARIABLE}") from None


class _OpaqueSerializer(SerializerProtocol):
    """Encrypts only if what it has read was encrypted. The shell's key may be another store's."""

    def __init__(self, plain: PlainSerializer) -> None:
        self._plain = plain
        self._encrypts = False

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        data = "msgpack", ormsgpack.packb(obj, option=ormsgpack.OPT_NON_STR_KEYS)
        return self._plain.encrypted(data) if self._encrypts else data

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, raw = self._plain.decrypted(data)
        self._encrypts |= kind != data[0]
        if kind == "msgpack":
            return _unpack(raw, ormsgpack.Ext)
        if kind in ("null", "bytes"):
            return None if kind == "null" else raw
        raise UnreadableError(f"it holds a value stored as {kind!r}, which the command cannot copy")

    dumps = dumps_typed
    loads = loads_typed


def _unpack(raw: bytes, load_object: Callable[[int, bytes], Any]) -> Any:
    return ormsgpack.unpackb(raw, ext_hook=load_object, option=ormsgpack.OPT_NON_STR_KEYS)


def _fields(code: int, raw: bytes) -> Any:
    if code == _ARRAY_CODE:
        return "<array>"
    value = _unpack(raw, _fields)
    if code not in _OBJECT_CODES:
        return value
    module, name, fields = value[:3]
    if (module, name) == ("langgraph.types", "Interrupt"):
        return _question(fields)
    if (module, name) == ("langgraph.types", "Send"):
        return Send(*fields[:2])
    if (module, name) == ("uuid", "UUID"):
        return str(uuid.UUID(fields))
    if (module, name) == ("datetime", "date"):
        return "{:04}-{:02}-{:02}".format(*fields)
    return fields


def _question(fields: dict[str, Any]) -> Interrupt:
    known = {field.name for field in dataclasses.fields(Interrupt)}  # `response_schema` is newer
    return Interrupt(**{"id": "", **{name: fields[name] for name in known & fields.keys()}})


# Keeps one damaged or encrypted thread from hiding all the others.

_IDS_SHOWN = 5
_REQUIRED_KEYS = {"id", "ts", "channel_versions", "versions_seen"}


class UnreadableThreads:
    """Makes the command's own saver treat what it cannot read as missing, and notes the cause."""

    def __init__(
        self, inner: BaseCheckpointSaver[Any], on_read: Callable[[], None] = lambda: None
    ) -> None:
        self.ids_by_cause: dict[str, dict[str, None]] = {}  # the inner dicts are ordered sets
        self.saver = inner
        self._on_read = on_read
        self._get_tuple = inner.get_tuple
        self._list = inner.list
        vars(inner)["get_tuple"] = self._get_if_readable

    def also_in_lists(self) -> None:
        """For a search by age, which lists each thread's checkpoints to find a subgraph's."""
        vars(self.saver)["list"] = self._list_while_readable

    def messages(self) -> list[str]:
        return [cannot_read(list(ids), cause) for cause, ids in self.ids_by_cause.items()]

    def _get_if_readable(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._on_read()
        try:
            saved = self._get_tuple(config)
            return _checked(saved) if saved else None
        except Exception as error:
            self._note(config, error)
            return None

    def _list_while_readable(
        self, config: RunnableConfig, **options: Any
    ) -> Iterator[CheckpointTuple]:
        try:
            yield from map(_checked, self._list(config, **options))
        except Exception as error:
            self._note(config, error)

    def _note(self, config: RunnableConfig, error: Exception) -> None:
        ids = self.ids_by_cause.setdefault(cause_of(error), {})
        ids[config["configurable"]["thread_id"]] = None


def cause_of(error: Exception) -> str:
    if type(error).__name__ in ("OperationalError", "InterfaceError"):
        raise error  # the database has a problem, and not just this thread
    if isinstance(error, UnreadableError):
        return str(error)
    return f"it is damaged, or in a newer format ({type(error).__name__})"


def cannot_read(ids: list[str], cause: str) -> str:
    more = f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else ""
    return f"Cannot read thread {', '.join(map(repr, ids[:_IDS_SHOWN]))}{more}: {cause}."


def _checked(saved: CheckpointTuple) -> CheckpointTuple:
    """Raise now, while the error can still be tied to its thread."""
    read_task_statuses(saved.pending_writes)
    if missing := _REQUIRED_KEYS - saved.checkpoint.keys():
        raise KeyError(*missing)
    return saved
