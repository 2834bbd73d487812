"""Reading a thread's audit trail."""

from __future__ import annotations

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._reads import unknown_thread
from .._store.answer_log import AnswerLog, AnswerRecord


def list_answers(inner: io.Saver, config: RunnableConfig) -> io.Op[list[AnswerRecord]]:
    log = AnswerLog()
    yield from io.scan(inner, config, log.add)
    if log.is_empty:
        raise unknown_thread(config)
    return log.records()
