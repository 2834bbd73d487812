"""The `status-saver` command. It parses, calls the library and prints.

`commands` declares the subcommands, and `listings` and `maintenance` carry them out. What those
need beyond the public API is in `library`.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Sequence

from .text import CommandError, one_line


def main() -> int:
    warnings.simplefilter("ignore")  # LangGraph's notices are for the app's developers
    logging.disable(logging.WARNING)
    return run_command(sys.argv[1:])


def run_command(arguments: Sequence[str]) -> int:
    """Returns the exit status. Every error becomes one line on stderr."""
    try:
        from .commands import run
    except ImportError as error:
        return _fail(CommandError.not_installed("cli", error))
    try:
        code = run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except CommandError as error:
        return _fail(error)
    except Exception as error:
        return _fail(CommandError(f"{type(error).__name__}: {error}"))


def _fail(error: CommandError) -> int:
    print(one_line(str(error)), file=sys.stderr)
    return error.code
