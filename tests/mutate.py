"""Puts one small fault at a time into the core, and lists those that its direct tests miss.

python -m tests.mutate [MODULE ...]

The faults are mutmut's. Its own runner passes over properties and the lambdas of a table.
"""

import compileall
import importlib
import os
import py_compile
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import libcst as cst
import pytest
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).parent.parent
CHECKED = py_compile.PycInvalidationMode.CHECKED_HASH
TESTED_IN = {"view": "step", "writes": "codec", "waiting": "history"}
LEFT_OUT = ("string.lower", "string.upper")  # `string.wrap` changes the same strings


class Faults(cst.CSTVisitor):
    """Leaves types and prose alone."""

    def __init__(self):
        self.found = []

    def on_visit(self, node):
        code = cst.Module([]).code_for_node
        is_prose = isinstance(node, cst.BaseString) and " " in code(node).strip('f"')
        is_type = isinstance(node, cst.Assign) and code(node.targets[0]).istitle()
        if is_prose or is_type or isinstance(node, cst.Annotation | cst.Decorator | cst.ImportFrom):
            return False
        for kind, name, operator in mutation_operators:
            if isinstance(node, kind) and name not in LEFT_OUT:
                self.found += [(node, changed) for changed in operator(node)]
        return True


def is_caught(folder, module):
    own = Path(folder, f"tests/core/test_{TESTED_IN.get(module, module)}.py")
    files = sorted(Path(folder).glob("tests/core/test_*.py"), key=lambda file: file != own)
    options = ["-x", "--noconftest", "--assert=plain", "--tb=no", "-p", "no:cacheprovider"]
    if (child := os.fork()) == 0:
        signal.alarm(30)
        sys.path[0], sys.stdout, sys.stderr = folder, *[open(os.devnull, "w")] * 2  # noqa: SIM115
        del sys.modules["tests"]
        os._exit(any(pytest.main([*options, *map(str, some)]) for some in (files[:1], files[1:])))
    return os.waitpid(child, 0)[1] != 0


def main(modules):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    importlib.import_module("langgraph.graph")  # once, and not in each child
    total = missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ("status_saver", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        compileall.compile_dir(folder, quiet=1, force=True, invalidation_mode=CHECKED)
        assert not is_caught(folder, ""), "the tests fail as they are"
        for file in sorted(Path(folder).glob("status_saver/_core/[a-z]*.py")):
            if modules and file.stem not in modules:
                continue
            source = MetadataWrapper(cst.parse_module(file.read_text()))
            source.module.visit(faults := Faults())
            for node, changed in faults.found:
                file.write_text(source.module.deep_replace(node, changed).code)
                total += 1
                if not is_caught(folder, file.stem):
                    missed += 1
                    line = source.resolve(PositionProvider)[node].start.line
                    old, new = (
                        " ".join(source.module.code_for_node(n).split()) for n in (node, changed)
                    )
                    print(f"{file.name}:{line}: {old}  ->  {new}", flush=True)
            file.write_text(source.module.code)
    print(f"{total} faults, {missed} missed")


if __name__ == "__main__":
    main(sys.argv[1:])
