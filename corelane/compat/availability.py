"""`torch.cuda.is_available()` on a machine with no GPU. It is false, unless that could only end a TileLang script."""

from __future__ import annotations

import ast
import linecache
import sys
from functools import cache
from types import FrameType

RUNNERS = ("corelane.", "runpy", "_pytest")  # the modules that run a script, whose handlers are not its own


def is_available() -> bool:
    """A script that chooses its device gets the CPU. One that would stop with an error goes on, on the stand-in."""
    caller = sys._getframe(1)
    if "tilelang" not in sys.modules:
        return False
    from corelane.dataflow.frontend.engine.builder import tracing

    file, line = caller.f_code.co_filename, caller.f_lineno
    if caller.f_globals.get("__name__", "").startswith("corelane.") and (builder := tracing()):
        file, line = builder.span.file, builder.span.line  # the front end makes the calls that are written in a kernel
    return line in _demands(_source(file)) and not _would_be_caught(caller)


def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def _parsed(text: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(text)))
    except SyntaxError:  # it has changed since it was loaded
        return []


def _lines(node: ast.expr | ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _asks(test: ast.expr) -> bool:
    """Whether the test is false whenever there is no GPU."""
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_asks, test.values))
    return isinstance(test, ast.Call) and ast.unparse(test.func).endswith("is_available")


def _fails(body: list[ast.stmt]) -> bool:
    """Whether a branch ends the script with an error. A status of zero, and a test's skip, are none."""
    last = body[-1] if body else None
    ending = last.exc if isinstance(last, ast.Raise) else last.value if isinstance(last, ast.Expr) else None
    name = ast.unparse(ending.func if isinstance(ending, ast.Call) else ending).lower() if ending else ""
    if name.endswith("exit"):
        return isinstance(ending, ast.Call) and any(ast.unparse(arg) not in ("0", "None") for arg in ending.args)
    return isinstance(last, ast.Raise) and "skip" not in name


@cache
def _demands(text: str) -> set[int]:
    """The lines of the tests that fail without a GPU."""
    found: set[int] = set()
    for node in _parsed(text):
        match node:
            case ast.Assert(test) if _asks(test):
                found.update(_lines(test))
            case ast.If(test, _, otherwise) if _asks(test) and _fails(otherwise):
                found.update(_lines(test))
            case ast.If(ast.UnaryOp(ast.Not(), test), body) if _asks(test) and _fails(body):
                found.update(_lines(test))
    return found


@cache
def _handled(text: str) -> set[int]:
    """The lines that have a handler around them."""
    tries = (node for node in _parsed(text) if isinstance(node, ast.Try) and node.handlers)
    return {line for node in tries for statement in node.body for line in _lines(statement)}


def _would_be_caught(frame: FrameType | None) -> bool:
    """Whether the script has a handler around this, as far up as its own code goes."""
    while frame and not frame.f_globals.get("__name__", "").startswith(RUNNERS):
        if frame.f_lineno in _handled(_source(frame.f_code.co_filename)):
            return True
        frame = frame.f_back
    return False
