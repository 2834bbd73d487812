"""Puts one small fault at a time into the core, and lists those that its direct tests miss.

python -m tests.mutate [MODULE ...]

The faults are mutmut's. Its own runner passes over properties and the lambdas of a table.
"""

import compileall
import gc
import importlib
import itertools
import os
import py_compile
import shutil
import signal
import sys
import tempfile
from collections import ChainMap
from pathlib import Path

import libcst as cst
from libcst.metadata import ByteSpanPositionProvider, MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).parent.parent
CHECKED = py_compile.PycInvalidationMode.CHECKED_HASH
PURE = (
    "_format/[a-z]*.py",
    "_resume/[a-z]*.py",
    "_edit/conflicts.py",
    "_edit/carry.py",
    "_index/feed.py",
    "_index/log_rows.py",
    "_retention/plan.py",
    "_untracked/losses.py",
)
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


def with_fault(source, code, node, changed):
    """Spliced as text, since rebuilding the tree takes longer than the tests do."""
    span = source.resolve(ByteSpanPositionProvider)[node]
    old, new = (source.module.code_for_node(each).encode() for each in (node, changed))
    start = span.start - old.find(code[span.start : span.start + span.length])
    if code[start : start + len(old)] == old:
        return code[:start] + new + code[start + len(old) :]
    return source.module.deep_replace(node, changed).bytes


def run_tests():
    """Without pytest's runner, which takes twenty times as long as the tests do."""
    for file in sorted(Path(sys.path[0]).glob("tests/core/test_*.py")):
        for name, test in vars(importlib.import_module(f"tests.core.{file.stem}")).items():
            if name.startswith("test_"):
                marks = [mark.args for mark in getattr(test, "pytestmark", ())]
                choices = [
                    [{n: v} if isinstance(n, str) else dict(zip(n, v, strict=True)) for v in values]
                    for n, values in marks
                ]
                for parts in itertools.product(*choices):
                    test(**ChainMap(*parts))


def is_caught(folder):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        sys.path[0] = folder
        del sys.modules["tests"]
        try:
            run_tests()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


def main(modules):
    for name in ("langgraph.graph", "langgraph.checkpoint.memory", "pytest"):
        importlib.import_module(name)  # once, and not in each child
    gc.disable()
    total = missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ("status_saver", "tests", "docs"):
            shutil.copytree(ROOT / name, Path(folder, name))
        Path(folder, "status_saver/__init__.py").write_text("")  # the core alone is quick to import
        compileall.compile_dir(folder, quiet=1, force=True, invalidation_mode=CHECKED)
        assert not is_caught(folder), "the tests fail as they are"
        for file in sorted(f for glob in PURE for f in Path(folder, "status_saver").glob(glob)):
            if modules and file.stem not in modules:
                continue
            source = MetadataWrapper(cst.parse_module(code := file.read_bytes()))
            source.module.visit(faults := Faults())
            for node, changed in faults.found:
                total += 1
                file.write_bytes(with_fault(source, code, node, changed))
                if not is_caught(folder):
                    missed += 1
                    line = source.resolve(PositionProvider)[node].start.line
                    old, new = (
                        " ".join(source.module.code_for_node(n).split()) for n in (node, changed)
                    )
                    print(f"{file.name}:{line}: {old[:99]}  ->  {new[:99]}", flush=True)
            file.write_bytes(code)
    print(f"{total} faults, {missed} missed")


if __name__ == "__main__":
    main(sys.argv[1:])
