import argparse
import asyncio
import importlib.metadata
import json
import platform
from pathlib import Path

from tests.support import servers

from . import costs, index, load, peer, pooled, ratios, retention, rough, search, soak

PARTS = {
    "ratios": ratios.run,
    "load": load.run,
    "peer": peer.run,
    "storage": costs.storage,
    "growth": costs.growth,
    "memory": costs.memory,
    "threads": search.threads,
    "index": index.reads,
    "triggers": index.approval,
    "status": search.status,
    "prune": retention.prune,
    "purge": retention.purge,
    "soak": soak.run,
    "rough": rough.run,
    "pooled": pooled.run,
    "million": index.million,
}
OPTIONAL = {"million"}


def cell(value):
    if isinstance(value, float):
        return f"{value:.3f}" if value < 10 else f"{value:.0f}"
    return "-" if value is None else str(value)


def print_row(cells):
    print(
        "".join(f"{text:<29}" if n == 0 else f"  {text:>13}" for n, text in enumerate(cells)),
        flush=True,
    )


async def measure(options, postgres):
    results = {
        "langgraph": importlib.metadata.version("langgraph"),
        "python": platform.python_version(),
    }
    for part in options.parts or [part for part in PARTS if part not in OPTIONAL]:
        print(f"\n{part} (LangGraph {results['langgraph']}, Python {results['python']})")
        rows = results[part] = []
        async for row in PARTS[part](options, postgres):
            if not rows:
                print_row(row)
            print_row(map(cell, row.values()))
            rows.append(row)
        # After each part, so that a run that is interrupted keeps what it has measured.
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Wrapped beside unwrapped."
    )
    parser.add_argument(
        "parts", nargs="*", help=f"from {', '.join(PARTS)}; by default all but million"
    )
    parser.add_argument("--seconds", type=float, default=4, help="for each ratio (default: 4)")
    parser.add_argument("--only", action="append", default=[], help="only rows with this text")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    with servers.postgres(fsync=True) as postgres:
        asyncio.run(measure(options, postgres))


if __name__ == "__main__":
    main()
