"""Free-variable analysis of a Python function: the outer names that it reads, and the attributes it takes from them."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corelane.dataflow.frontend.engine import source

_COLLECTING = ("append", "appendleft", "extend", "add")


class Use(NamedTuple):
    """`np.random.rand` is a use of `np`, with a path of two attributes."""

    path: tuple[str, ...]
    line: int
    only_writes: bool = False  # as `count += 1`, `log[key] = x`, `totals.calls = n` and `log.append(x)` do


class Uses(NamedTuple):
    variables: dict[str, list[Use]]  # global, builtin and closure variables
    imports: list[tuple[str, Use]]  # modules that the function imports itself, by names that may be relative
    attributes: frozenset[str]  # all that it may read, from anything


_known: WeakKeyDictionary[CodeType, dict[str, Uses]] = WeakKeyDictionary()  # equal code may come from several files


def uses_of(function: FunctionType) -> Uses:
    by_file, file = _known.setdefault(function.__code__, {}), function.__code__.co_filename
    if file not in by_file:
        by_file[file] = _analysed(function.__code__, source.find_syntax(function))
    return by_file[file]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for part in code.co_consts:
        if isinstance(part, CodeType):
            yield from _nested(part)


def _analysed(code: CodeType, tree: source.FunctionNode | None) -> Uses:
    """Bytecode says which names are outer ones, and the source, where there is any, says how they are used."""
    instructions = [each for part in _nested(code) for each in dis.get_instructions(part)]
    outer = [*code.co_freevars, *(i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))]
    outer = [name for name in outer if name.isidentifier()]  # pytest adds others, to explain a failed assertion
    attributes = {name for part in _nested(code) for name in part.co_names}
    anyhow = Use((), code.co_firstlineno)
    if tree is None:
        imports = [(i.argval or ".", anyhow) for i in instructions if i.opname == "IMPORT_NAME"]
        return Uses({name: [anyhow] for name in outer}, imports, frozenset(attributes))
    nodes = [node for part in (tree.body if isinstance(tree.body, list) else [tree.body]) for node in ast.walk(part)]
    annotated = list(_in_annotations(nodes))  # Python leaves these out of the bytecode, and tile programs read them
    own = {*code.co_varnames, *code.co_cellvars}
    outer += [node.id for node in annotated if isinstance(node, ast.Name) and node.id not in own]
    nodes = list(dict.fromkeys(nodes + annotated))
    named = [node for node in nodes if isinstance(node, ast.Attribute)]
    stored = {node.attr for node in named} - {node.attr for node in named if isinstance(node.ctx, ast.Load)}
    attributes = attributes.union(node.attr for node in named) - stored
    spelling = set()  # the `getattr`s that only spell out an attribute
    for node in nodes:
        match node:
            case ast.Call(ast.Name("getattr") as function, [_, ast.Constant(str(name)), *_]):
                attributes.add(name)
                spelling.add(function)
            case ast.MatchClass(patterns=positional, kwd_attrs=names):
                attributes.update(names, ["__match_args__"] if positional else ())
    found = _by_name(nodes, spelling)
    imports = [
        (module, use._replace(path=prefix + use.path))
        for name, module, prefix in _imports(nodes)
        for use in found.get(name, ())
    ]
    return Uses({name: found.get(name, [anyhow]) for name in outer}, imports, frozenset(attributes))


def _in_annotations(nodes: list[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.AnnAssign | ast.arg) and (annotation := node.annotation):
            if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
                with suppress(SyntaxError):
                    annotation = ast.increment_lineno(ast.parse(annotation.value, mode="eval").body, node.lineno - 1)
            yield from ast.walk(annotation)


def _by_name(nodes: list[ast.AST], harmless: set[ast.Name]) -> dict[str, list[Use]]:
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    found: dict[str, list[Use]] = {}
    for name in (node for node in nodes if isinstance(node, ast.Name)):
        uses, path = found.setdefault(name.id, []), list[str]()
        end: ast.Name | ast.Attribute = name
        while isinstance(parent := parents.get(end), ast.Attribute):
            end, path = parent, [*path, parent.attr]
        if isinstance(parent, ast.Subscript) and parent.value is end:
            only_writes = not path and not isinstance(parent.ctx, ast.Load)
        elif isinstance(parent, ast.Call) and isinstance(parents.get(parent), ast.Expr) and parent.func is end:
            only_writes = len(path) == 1 and path[0] in _COLLECTING
        else:
            only_writes = len(path) <= 1 and not isinstance(end.ctx, ast.Load)
        if not only_writes and not isinstance(end.ctx, ast.Load):
            path = path[:-1]  # the object that is written to may have a say
        if name not in harmless:
            uses.append(Use(tuple(path), name.lineno, only_writes))
    return found


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each name that an import binds, with the module and the path within it that the name stands for."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, ()
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, "." * node.level + (node.module or ""), (alias.name,)
