"""Draws the README's chart: `python -m benchmarks.chart RESULTS.json CHART.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"memory": "#0072b2", "sqlite": "#e69f00", "pool": "#009e73"}
NAMES = {"memory": "memory", "sqlite": "SQLite", "pool": "Postgres pool"}
WORKS = (
    *("20 plain steps", "approval", "approval in a subgraph", "approval through stream"),
    *("agent, 200 messages", "update_state"),
)


def draw(results, path):
    rows = [row for row in results["ratios"] if row["work"] in WORKS and row["store"] in COLOURS]
    series = list(dict.fromkeys((row["store"], row["side"]) for row in rows))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "status_saver"})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for n, (store, side) in enumerate(series):
        own = [row for row in rows if (row["store"], row["side"]) == (store, side)]
        ys = [WORKS.index(row["work"]) + (n - 2.5) * 0.12 for row in own]
        axes.hlines(ys, [r["low"] for r in own], [r["high"] for r in own], COLOURS[store], lw=1)
        face = COLOURS[store] if side == "sync" else "white"
        style = {"color": COLOURS[store], "markerfacecolor": face, "markersize": 5}
        axes.plot([row["ratio"] for row in own], ys, "o", label=f"{NAMES[store]}, {side}", **style)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(WORKS)), WORKS)
    axes.invert_yaxis()
    axes.set_xlabel(f"wrapped / unwrapped time on LangGraph {results['langgraph']}, with quartiles")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
