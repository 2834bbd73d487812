"""The rule table as docs/internals.md has it. `python -m tests.support.table` prints it."""

from status_saver._resume.rules import DURING_THE_RUN, RUN_TABLE, TABLE, Allow


def as_markdown():
    lines = ["| When | What happens |", "|---|---|"]
    for section, rules in {**TABLE, DURING_THE_RUN: RUN_TABLE}.items():
        lines.append(f"| **{section}** | |")
        for rule in rules:
            is_allowed = isinstance(rule.then, Allow)
            then = rule.then.description if is_allowed else f"Refused: `{rule.then.reason}`"
            lines.append(f"| {rule.when} | {then} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(as_markdown(), end="")
