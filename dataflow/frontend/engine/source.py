"""Finding the syntax tree of a Python function, and the names that it binds."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import TypeAlias

from corelane.dataflow.errors import CompileError, Span

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@lru_cache(maxsize=64)
def _functions(text: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """A file's functions, by the name and first line that their code objects have."""
    found: dict[tuple[str, int], list[FunctionNode]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault((node.name, first), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def find_syntax(function: FunctionType) -> FunctionNode | None:
    """The function's tree, with its file's line numbers. IPython's cells are in `linecache` like files."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        functions = _functions("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    candidates = functions.get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:
        candidates = [node for node in candidates if isinstance(node, ast.Lambda) and _is_source_of(node, code)]
    return candidates[-1] if candidates else None  # of nested lambdas that fit, the innermost


def _is_source_of(node: ast.Lambda, code: CodeType) -> bool:
    """Tell apart the lambdas on one line."""
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    places = [(line, column) for line, _, column, stop in code.co_positions() if line and column is not None and stop]
    if places:
        return all(start <= place <= end for place in places)
    # From Python 3.12, one that only returns a constant has no columns.
    compiled = compile(ast.Expression(node), code.co_filename, "eval")
    ours = [_contents(part) for part in compiled.co_consts if isinstance(part, CodeType)]
    return _contents(code) in ours


def _contents(code: CodeType) -> object:
    return code.co_code, repr(code.co_consts), code.co_names, code.co_varnames


def syntax(function: FunctionType) -> FunctionNode:
    node = find_syntax(function)
    if node is None:
        code = function.__code__
        raise CompileError(
            f"cannot read the source of `{function.__name__}`",
            Span(code.co_filename, code.co_firstlineno),
            "Define it with `def` in a file, IPython or Jupyter, and do not edit the file while the program runs.",
        )
    return node


def span_of(node: ast.AST, file: str) -> Span:
    line, start = getattr(node, "lineno", 0), getattr(node, "col_offset", 0)
    end = getattr(node, "end_col_offset", 0) if getattr(node, "end_lineno", 0) == line else 0
    text = linecache.getline(file, line)
    if not text.isascii():  # the tree counts bytes
        start, end = (len(text.encode()[:n].decode(errors="ignore")) for n in (start, end))
    return Span(file, line, start, end)


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those under them, leaving out the insides of nested functions and comprehensions."""
    pending = list(nodes)[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            pending += list(ast.iter_child_nodes(node))[::-1]


@lru_cache(maxsize=1024)
def local_names(node: FunctionNode) -> frozenset[str]:
    return frozenset(bound_names(node.body if isinstance(node, ast.FunctionDef) else [node.body]))


def bound_names(nodes: Iterable[ast.AST]) -> dict[str, bool]:
    """Each name that the code binds, and whether anything other than `+=` and its kin does."""
    scope = list(in_scope(nodes))
    augmented = {id(node.target) for node in scope if isinstance(node, ast.AugAssign)}
    names: dict[str, bool] = {}
    for node in scope:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names[node.id] = names.get(node.id, False) or id(node) not in augmented
        elif isinstance(node, ast.FunctionDef):
            names[node.name] = True
    return names
