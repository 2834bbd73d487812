"""The I/O of a top-level run's first read: take the thread's turn, then read what it needs."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from ._engine.run import Run
from ._engine.start import Request
from ._errors import ThreadBusyError
from ._langgraph import CONF
from ._locks.turns import Turn
from ._rules.history import History
from ._rules.waiting import Wait


class FirstRead:
    def __init__(
        self, inner: BaseCheckpointSaver[Any], config: RunnableConfig, run: Run, request: Request
    ) -> None:
        self._inner, self._config, self._run, self._request = inner, config, run, request
        self.thread_id = request.thread_id

    def take(self, turn: Turn, timeout: float) -> None:
        holder = turn.holder()
        if not turn.take():
            if (wait := self._wait(turn.holder() or holder, timeout)) is None:
                return
            while True:
                if wait.should_look(self._elapsed()):
                    wait.look(self._history(self._inner.get_tuple(self._head())), self._elapsed())
                if self._gives_up(wait):
                    return
                if wait.may_try and turn.take():
                    break
                time.sleep(self._pause(wait, timeout))
        self._run.hold(turn)

    async def atake(self, turn: Turn, timeout: float) -> None:
        holder = turn.holder()
        if not await turn.atake():
            if (wait := self._wait(turn.holder() or holder, timeout)) is None:
                return
            while True:
                if wait.should_look(self._elapsed()):
                    head = await self._inner.aget_tuple(self._head())
                    wait.look(await self._ahistory(head), self._elapsed())
                if self._gives_up(wait):
                    return
                if wait.may_try and await turn.atake():
                    break
                await asyncio.sleep(self._pause(wait, timeout))
        self._run.hold(turn)

    def read(self) -> CheckpointTuple | None:
        saved = self._inner.get_tuple(self._config)
        if self._request.answer is not None:
            history = self._request.history = self._history(saved)
            if saved and self._config[CONF].get("checkpoint_id"):
                history.compare(self._inner.get_tuple(self._head()))
            if history.wants_subgraphs():
                history.add_subgraphs(filter(history.lies_under, self._inner.list(self._thread())))
        return saved

    async def aread(self) -> CheckpointTuple | None:
        saved = await self._inner.aget_tuple(self._config)
        if self._request.answer is not None:
            history = self._request.history = await self._ahistory(saved)
            if saved and self._config[CONF].get("checkpoint_id"):
                history.compare(await self._inner.aget_tuple(self._head()))
            if history.wants_subgraphs():
                everything = self._inner.alist(self._thread())
                history.add_subgraphs([s async for s in everything if history.lies_under(s)])
        return saved

    def _history(self, saved: CheckpointTuple | None) -> History:
        history = History(saved, self._request.answer, every_step=self._request.every_step)
        while wanted := history.wanted():
            history.add(self._inner.get_tuple(self._at(wanted)))
        return history

    async def _ahistory(self, saved: CheckpointTuple | None) -> History:
        history = History(saved, self._request.answer, every_step=self._request.every_step)
        while wanted := history.wanted():
            history.add(await self._inner.aget_tuple(self._at(wanted)))
        return history

    def _wait(self, holder: Turn | None, timeout: float) -> Wait | None:
        """None for a run that goes ahead without the lock."""
        if not self._request.resumes or (holder and self._run.is_called_by(holder)):
            return None
        self._began = time.monotonic()
        wait = Wait(self._request.answer, holder.asked.copy() if holder else None, timeout)
        self._request.arrival = wait.arrival
        return wait

    def _gives_up(self, wait: Wait) -> bool:
        self._request.repeat = wait.repeat  # the run goes on only to be refused
        return wait.repeat

    def _pause(self, wait: Wait, timeout: float) -> float:
        if (pause := wait.pause(self._elapsed())) is None:
            raise ThreadBusyError(self._request.thread_id, timeout)
        return pause

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _at(self, other: RunnableConfig) -> RunnableConfig:
        """The run's config, whose other keys a saver may need, at another checkpoint."""
        return {**self._config, CONF: {**self._config[CONF], **other[CONF]}}

    def _head(self) -> RunnableConfig:
        return self._at({CONF: {"checkpoint_id": None}})

    def _thread(self) -> RunnableConfig:
        keys = self._config[CONF].items()
        return {CONF: {k: v for k, v in keys if k not in ("checkpoint_id", "checkpoint_ns")}}
