"""Makes an app's store slow to take a checkpoint, or fail to."""

import asyncio
import time

from ..support.graphs import Boom


class UnsteadyStore:
    def __init__(self, app, *, is_slow):
        self.puts_until_failure = None  # once a put has failed, the store is down for that run
        delay = 0.002 * is_slow
        put, aput = app.inner.put, app.inner.aput

        def unsteady_put(*args):
            time.sleep(delay)
            self._count()
            return put(*args)

        async def unsteady_aput(*args):
            await asyncio.sleep(delay)
            self._count()
            return await aput(*args)

        vars(app.inner).update({"aput": unsteady_aput} if app.is_async else {"put": unsteady_put})

    def _count(self):
        if self.puts_until_failure is not None:
            self.puts_until_failure -= 1
            if self.puts_until_failure < 0:
                raise Boom
