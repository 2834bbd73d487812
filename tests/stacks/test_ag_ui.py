"""The AG-UI adapter, as it comes and with the subclass in docs/production.md."""

import uuid

import pytest
from ag_ui.core import RunAgentInput
from ag_ui_langgraph import LangGraphAgent
from langgraph.checkpoint.memory import InMemorySaver

from status_saver import StatusSaver

from ..reference.test_docs import ROOT, blocks
from ..support.graphs import config
from .payer import NO, YES, amount, payer


@pytest.fixture
def with_ids():
    source = next(code for _, code in blocks(ROOT / "docs/production.md") if "ag_ui" in code)
    exec(source, names := {})
    return names["AgentWithIds"]


class Chat:
    def __init__(self, kind, **options):
        self.graph = payer(StatusSaver(InMemorySaver(), **options))
        self.agent = kind(name="payer", graph=self.graph, emit_interrupt_outcome=True)
        self.thread_id = config()["configurable"]["thread_id"]

    async def send(self, **fields):
        """The last event."""
        empty = {"state": {}, "messages": [], "tools": [], "context": [], "forwarded_props": {}}
        run = RunAgentInput(thread_id=self.thread_id, run_id=str(uuid.uuid4()), **empty | fields)
        return [event async for event in self.agent.clone().run(run)][-1]

    async def ask(self, text="pay the bills"):
        event = await self.send(messages=[{"id": text, "role": "user", "content": text}])
        return event.outcome.interrupts[0].id

    async def answer(self, id, payload=None, status="resolved"):
        return await self.send(resume=[{"interrupt_id": id, "status": status, "payload": payload}])

    @property
    def seen(self):
        state = self.graph.get_state(config())
        paid = [m.text for m in state.values["messages"] if m.text.startswith("sent")]
        return [amount(question.value) for question in state.interrupts], paid


async def test_as_it_comes_it_drops_ids_so_a_double_click_is_refused():
    id = await (chat := Chat(LangGraphAgent)).ask()
    await chat.answer(id, YES)
    assert "without an id" in (await chat.answer(id, YES)).message
    assert chat.seen == ([9000], ["sent 10"])


async def test_with_ids_a_double_click_is_refused(with_ids):
    id = await (chat := Chat(with_ids)).ask()
    (second,) = (await chat.answer(id, YES)).outcome.interrupts
    again = await chat.answer(id, YES)
    assert (again.type, chat.seen) == ("RUN_ERROR", ([9000], ["sent 10"]))
    assert "this answer already" in again.message
    await chat.answer(second.id, NO)
    assert chat.seen == ([], ["sent 10"])


async def test_with_ids_a_message_leaves_the_question_and_a_dismissal_rejects(with_ids):
    id = await (chat := Chat(with_ids)).ask()
    assert await chat.ask("any news?") == id
    await chat.answer(id, YES, "cancelled")
    assert chat.seen == ([9000], [])
