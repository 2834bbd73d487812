"""Reads stored values without importing or calling anything that they name."""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from collections.abc import Callable
from typing import Any

import ormsgpack  # langgraph-checkpoint requires it
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.types import Interrupt, Send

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

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        raise NotImplementedError("What this serializer loads has lost its classes.")

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, raw = data
        kind, _, cipher = kind.partition("+")
        if cipher:
            raw = self._decrypt(cipher, raw)
        return self._decode(kind, raw)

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

    def _decrypt(self, cipher: str, raw: bytes) -> Any:
        if self._encrypted is None:
            raise UnreadableError(f"its rows are encrypted; set {KEY_VARIABLE} to open them")
        try:
            return self._encrypted.cipher.decrypt(cipher, raw)
        except (ValueError, AssertionError):
            raise UnreadableError(f"its rows are encrypted, and not with {KEY_VARIABLE}") from None


class LosslessSerializer(PlainSerializer):
    """Stores again what it has loaded, so that the app gets its own classes back."""

    _has_decrypted = False  # a key that is merely set does not show that the app has one

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        raw = _pack(obj)
        if not self._has_decrypted:
            return "msgpack", raw
        cipher, encrypted = self._encrypted.cipher.encrypt(raw)
        return f"msgpack+{cipher}", encrypted

    def _decode(self, kind: str, raw: bytes) -> Any:
        if kind == "json":
            raise UnreadableError("it holds a value stored as JSON, whose classes would be lost")
        return _unpack(raw, _kept) if kind == "msgpack" else super()._decode(kind, raw)

    def _decrypt(self, cipher: str, raw: bytes) -> Any:
        plain = super()._decrypt(cipher, raw)
        self._has_decrypted = True
        return plain


@dataclasses.dataclass(eq=False)
class _StoredObject:
    """An object as msgpack has it: an extension type, and usually (module, class name, fields)."""

    code: int
    parts: Any


def _pack(value: Any) -> bytes:
    options = ormsgpack.OPT_NON_STR_KEYS | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    return ormsgpack.packb(value, default=_as_extension, option=options)


def _as_extension(value: object) -> ormsgpack.Ext:
    if not isinstance(value, _StoredObject):
        raise UnreadableError(f"a question or an answer holds a {type(value).__name__}")
    return ormsgpack.Ext(value.code, _pack(value.parts))


def _kept(code: int, raw: bytes) -> Any:
    parts = _unpack(raw, _kept)
    if code not in _OBJECT_CODES:
        return _StoredObject(code, parts)
    module, name, fields = parts[:3]
    if (module, name) == ("langgraph.types", "Interrupt"):
        return _question(fields)
    if (module, name) == ("langgraph.types", "Send"):
        return Send(*fields[:2])
    if module == "builtins" and name in ("set", "frozenset"):
        fields.sort(key=repr)  # equal sets must compare equal, in whatever order they were stored
    return _StoredObject(code, parts)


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
