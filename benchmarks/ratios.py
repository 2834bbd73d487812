"""Wrapped time over unwrapped time, for each work, store and side."""

from status_saver import StatusSaver

from .measure import Side, address, compare, is_wanted
from .works import WORKS


async def run(options, postgres):
    for name, (work, flags, stores, pairs, sides) in WORKS.items():
        for store in stores:
            for side in sides:
                if is_wanted(options, f"{name}: {store} -{side}"):
                    call = Side(side == "async")
                    with address(store, postgres) as place:
                        async with call.saver(store, place) as inner:
                            saver = StatusSaver(inner, **dict.fromkeys(flags, True))
                            bare, wrapped = work(call, inner), work(call, saver)
                            figures = await compare(bare, wrapped, options.seconds, pairs)
                    yield {"work": name, "store": store, "side": side, **figures}
