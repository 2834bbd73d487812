"""Runs the `status-saver` command in this process, which saves a second of imports each time."""

import contextlib
import io
import os
import subprocess
from unittest import mock

from status_saver._cli import run_command


def run(*arguments, **env):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with (
        mock.patch.dict(os.environ, env),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        status = run_command(arguments)
    printed = [stream.buffer.getvalue().decode() for stream in (stdout, stderr)]
    return subprocess.CompletedProcess(arguments, status, *printed)
