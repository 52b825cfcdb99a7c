"""The public surface of whichever `corelane` is imported, as JSON: `python surface.py DOCS`.

It maps each name to its parameters, or to None if it is not called. Members of classes and adapters count if the pages
in DOCS mention them.
"""

import argparse
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path

PLAIN = (bool, int, float, str, type(None))


def parameters(value):
    """Each as (name, kind, default). The default is None if there is none, and "..." if it is no plain value."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    defaults = (None if p.default is p.empty else repr(p.default) if type(p.default) in PLAIN else "..." for p in found)
    return [(p.name, p.kind.name, default) for p, default in zip(found, defaults, strict=True)]


def breaks(old, new):
    """How calls that the `old` surface accepts would fail, or mean something else, on the `new` one."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        if old[name] is not None:
            found += [f"{name}: {why}" for why in _changes(old[name], new[name])]
    return sorted(found)


def _changes(old, new):
    if new is None:
        yield "it cannot be called"
        return
    kinds = {kind for _, kind, _ in new}
    by_place = [p for p in new if p[1].startswith("POSITIONAL")]
    by_name = {p[0]: p for p in new if p[1] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    served = set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            yield from [f"*{name} is gone"] * (kind not in kinds)
            continue
        now = by_place[place] if kind.startswith("POSITIONAL") and place < len(by_place) else None
        if kind != "POSITIONAL_ONLY" and by_name.get(name) != now:
            now = by_name.get(name) if kind == "KEYWORD_ONLY" else None
        if now is None:
            yield f"`{name}` is gone or has moved"
        elif default not in (None, now[2]):
            yield f"the default of `{name}` was {default}"
        served.add(now and now[0])
    for name, kind, default in new:
        if name not in served and default is None and not kind.startswith("VAR"):
            yield f"`{name}` is new and has no default"


def surface(docs):
    import corelane as cl
    import corelane.compat
    import corelane.tile as T
    from corelane.cli import make_parser

    api = (docs / "api.md").read_text()
    mentioned = set(re.findall(r"[`.](\w+)", "".join(map(Path.read_text, docs.glob("*.md")))))
    found = {}

    def add(name, value, depth):
        found[name] = parameters(value) if callable(value) else None
        ours = getattr(value, "__module__", getattr(value, "__name__", "")) or ""
        if depth and (inspect.isclass(value) or inspect.ismodule(value)) and ours.startswith("corelane"):
            for member in mentioned.intersection([*dir(value), *getattr(value, "__annotations__", ())]):
                inner = getattr(value, member, None)
                if not member.startswith("_") and not (inspect.ismodule(inner) and "compat" not in inner.__name__):
                    add(f"{name}.{member}", inner, depth - 1)

    for module in map(import_module, re.findall(r"^## `(.*)`", api, re.M)):
        for name in module.__all__:
            add(f"{module.__name__}.{name}", getattr(module, name), 1)
    add("a kernel", type(cl.kernel(surface)), 1)
    add("a tile function", type(T.jit(parameters)), 1)
    corelane.compat.install()
    for name in ("ttl", "ttnn", "tilelang", "tilelens"):
        add(name, import_module(name), 2)
    for name in re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", re.search(r"\| for \|.*?\n\n", api, re.S)[0])):
        for decorator in (cl.kernel, T.jit):
            try:
                decorator(**{name: None})
                found[f"the setting {name} of {decorator.__name__}"] = None
            except cl.ArgumentError:
                pass
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for flag, action in parser._option_string_actions.items():
            found |= {f"corelane {command} {flag} {choice}": None for choice in ["", *(action.choices or ())]}
    return found


if __name__ == "__main__":
    print(json.dumps(surface(Path(sys.argv[1]))))
