"""What Valkey and DynamoDB cannot do. The scenarios run on them with `--stores`."""

import pytest

from status_saver import StatusSaver

from ..production.test_recover import OwnLock, stop_unrecorded
from ..support.graphs import ask, chain, config, say

pytestmark = [
    pytest.mark.parametrize("store", ["valkey", "dynamodb"]),
    pytest.mark.parametrize("durability", ["sync"]),
]


def test_threads_raises_and_does_not_show_an_empty_inbox(app):
    app.start(chain(gate=ask("pay")))
    with pytest.raises(NotImplementedError, match="cannot list its threads"):
        list(app.iterate(StatusSaver(app.inner), "threads"))
    assert app.status().state == "waiting"


def test_recover_needs_a_lock_that_all_workers_see(app):
    builder = chain(a=say("a"), b=say("b"))
    stop_unrecorded(app, builder, interrupt_before=["b"])
    with pytest.raises(ValueError, match="no lock keeps other workers out"):
        app.compile(builder).recover(config())
    g = app.compile(builder, lock=OwnLock())
    assert (g.recover(config()), g.log) == (True, ["a", "b"])


def test_a_run_reads_dynamodb_consistently_and_leaves_the_saver_as_it_is(app):
    if app.kind != "dynamodb":
        pytest.skip("Valkey's reads do not lag")
    reads = []
    for operation in ("GetItem", "Query"):
        app.inner.client.meta.events.register(
            f"provide-client-params.dynamodb.{operation}",
            lambda params, **_: reads.append(params.get("ConsistentRead")),
        )
    app.start(chain(team=chain(gate=ask("pay")).compile())).resume("yes")
    assert set(reads) == {True}
    reads.clear()
    app.inner.get_tuple(config())
    assert set(reads) == {False}
