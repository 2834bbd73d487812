"""The admission table as docs/promises.md has it. `python -m tests.support.table` prints it."""

from status_saver._core.admission import TABLE, Go


def as_markdown():
    lines = ["| When | What happens |", "|---|---|"]
    for part, rows in TABLE.items():
        lines.append(f"| **{part}** | |")
        for row in rows:
            then = row.then.does if isinstance(row.then, Go) else f"Refused: `{row.then.reason}`"
            lines.append(f"| {row.when} | {then} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(as_markdown(), end="")
