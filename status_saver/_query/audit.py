"""Reading a thread's audit trail."""

from __future__ import annotations

from langchain_core.runnables import RunnableConfig

from .. import _io as io
from .._habits import lists_everything
from .._names import CONF, RESUME
from .._reads.ancestors import Ancestors
from .._reads.through_saver import scan_thread, unknown_thread
from .._reads.without_state import read_special_writes
from .._sql.database import Database
from .._sql.saver_tables import thread_exists
from .._store.answer_log import AnswerLog, AnswerRecord


def list_answers(inner: io.Saver, config: RunnableConfig) -> io.Op[list[AnswerRecord]]:
    log = AnswerLog()
    database = Database.of(inner)
    if database and database.has_standard_reads:
        thread_id = config[CONF]["thread_id"]
        writes = yield from read_special_writes(database, thread_id, [RESUME])
        for checkpoint_id in writes:
            log.add_writes(thread_id, checkpoint_id, writes[checkpoint_id])
        # Second, because a prune stores its stubs before it deletes.
        log.add_archive((yield from Ancestors(inner, config).archive()))
        exists = bool(writes) or (yield from thread_exists(database, thread_id))
    else:
        yield from scan_thread(inner, config, log.add)
        if not lists_everything(inner) and (latest := (yield from io.get(inner, config))):
            log.add(latest)  # the async shallow Redis saver lists no writes
        exists = not log.is_empty
    if not exists:
        raise unknown_thread(config)
    return log.records()
