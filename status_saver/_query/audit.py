"""Reading a thread's audit trail."""

from __future__ import annotations

from langchain_core.runnables import RunnableConfig

from .. import _ops as ops
from .._format.answers import AnswerLog, AnswerRecord
from .._names import CONF, RESUME
from .._sql.saver_tables import thread_exists
from .._store.reads import Ancestors, read_special_writes, scan_thread, unknown_thread
from .._store.store import Store


def list_answers(store: Store, config: RunnableConfig) -> ops.Op[list[AnswerRecord]]:
    log = AnswerLog()
    database = store.database
    if database and database.has_standard_reads:
        thread_id = config[CONF]["thread_id"]
        writes = yield from read_special_writes(database, thread_id, [RESUME])
        for checkpoint_id in writes:
            log.add_writes(thread_id, checkpoint_id, writes[checkpoint_id])
        # Second, because a prune stores its stubs before it deletes.
        log.add_archive((yield from Ancestors(store, config).archive()))
        exists = bool(writes) or (yield from thread_exists(database, thread_id))
    else:
        yield from scan_thread(store, config, log.add)
        if not store.lists_everything and (latest := (yield from store.get(config))):
            log.add(latest)  # the async shallow Redis saver lists no writes
        exists = not log.is_empty
    if not exists:
        raise unknown_thread(config)
    return log.records()
