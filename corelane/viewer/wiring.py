"""Who hands data to whom: a launch as a graph of programs, circular buffers, semaphores, pipes and tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import Core, Event
from corelane.dataflow.stepping.loose_ends import resets
from corelane.viewer.study import Scene

if TYPE_CHECKING:
    import networkx as nx

_KINDS = {ir.Program: "program", ir.Ring: "buffer", ir.Semaphore: "semaphore", ir.Pipe: "pipe", ir.Tensor: "tensor"}
_SHAPES = {"program": "box", "buffer": "box3d", "semaphore": "diamond", "pipe": "cds", "tensor": "cylinder"}


class Arc(NamedTuple):
    source: ir.Named
    target: ir.Named
    verb: str


def kind_of(thing: ir.Named) -> str:
    return next(name for kind, name in _KINDS.items() if isinstance(thing, kind))


def arcs(program: ir.Program, s: ir.Stmt) -> list[Arc]:
    """What a statement joins within one core. A wait's arc leads to the program that waits."""
    match s:
        case ir.Push():
            return [Arc(program, s.ring, "push")]
        case ir.Wait():
            return [Arc(s.slot.ring, program, "wait")]
        case ir.Signal():
            return [Arc(program, s.semaphore, "signal")]
        case ir.SemaphoreWait():
            return [Arc(s.semaphore, program, "wait")]
        case ir.Send():
            return [Arc(program, s.pipe, "send")]
        case ir.Receive():
            return [Arc(s.pipe, program, "receive")]
        case ir.If() | ir.For() | ir.While():
            inner: Sequence[ir.Stmt] = [s]
        case _:
            inner = list(walk.statements([s]))
    verb = "share" if isinstance(s, ir.SharedLoad) else "read"
    found = [Arc(m, program, verb) for part in inner for m in walk.reads(part) if isinstance(m, ir.Tensor)]
    found += [Arc(program, m, "write") for part in inner for m in walk.writes(part) if isinstance(m, ir.Tensor)]
    return list(dict.fromkeys(found))


def launch_arcs(launch: ir.Launch) -> dict[Arc, list[ir.Stmt]]:
    """A wait's own `reset` has none, since it signals nobody."""
    found: dict[Arc, list[ir.Stmt]] = {}
    own = resets(launch)
    for program in launch.programs:
        for s in walk.statements(program.body):
            for arc in arcs(program, s) if s not in own else ():
                found.setdefault(arc, []).append(s)
    return found


def uses(scene: Scene) -> dict[Core, Counter[ir.Stmt]]:
    """How often each core ran each statement."""
    counts: dict[Core, Counter[ir.Stmt]] = {}
    for events in filter(None, scene.stage.schedule.threads):
        counts.setdefault(events[0].core, Counter()).update(e.statement for e in events if e.kind != "await")
    return counts


def relayed(scene: Scene) -> dict[Core, set[ir.Stmt]]:
    """For each core, the shared loads that another core always reads for it."""
    loads = [event for event in scene.stage.schedule.events if event.kind == "shared_load"]
    found: dict[Core, set[ir.Stmt]] = {}
    read = {(event.core, event.statement) for event in loads if event.value or not scene.study.mesh.multicast}
    for core, statement in {(event.core, event.statement) for event in loads} - read:
        found.setdefault(core, set()).add(statement)
    return found


def _crossings(event: Event) -> Iterator[tuple[Core, ir.Named, str]]:
    """What an event reaches on other cores."""
    s = event.statement
    if event.kind == "signal":
        subject, verb = s.semaphore, "signal"
    elif event.kind == "send":
        subject, verb = s.pipe, "send"
    elif event.kind == "copy" or (event.kind == "shared_load" and event.value):
        subject, verb = s.dst.memory.ring, "copy" if event.kind == "copy" else "multicast"
    else:
        return
    assert event.cores is not None
    for core in event.cores.members():
        if core != event.core or event.kind != "shared_load":
            yield core, subject, verb


def graph(scenes: Sequence[Scene]) -> nx.MultiDiGraph[Any]:
    """A tensor is the node of its name, and anything else the node (name, row, column). Edges are keyed by verb."""
    import networkx as nx

    whole: nx.MultiDiGraph[Any] = nx.MultiDiGraph(name=scenes[0].study.kernel.name if scenes else "")

    def node(thing: ir.Named, core: Core) -> object:
        kind = kind_of(thing)
        key = thing.name if kind == "tensor" else (thing.name, *core)
        whole.add_node(key, kind=kind, name=thing.name, core=None if kind == "tensor" else core)
        return key

    def join(source: object, target: object, verb: str, count: int, nbytes: int) -> None:
        old = whole.get_edge_data(source, target, verb, {"count": 0, "bytes": 0})
        whole.add_edge(source, target, verb, count=old["count"] + count, bytes=old["bytes"] + nbytes)

    for scene in scenes:
        multicasts = scene.study.mesh.multicast
        alike: dict[object, list[Event]] = {}
        for event in (*scene.stage.schedule.events, *(site.event for site in scene.sites if site.event.index < 0)):
            if event.kind != "await":
                key = event.statement, event.thread, event.cores, event.traffic() != (0, 0)
                alike.setdefault(key, []).append(event)
        for events in alike.values():
            event, s = events[0], events[0].statement
            here = node(event.program, event.core)
            for source, target, verb in arcs(event.program, s):
                if event.kind in ("signal", "send") or (event.kind == "shared_load" and multicasts and not event.value):
                    continue
                nbytes = event.nbytes or (s.ring.slot_bytes if isinstance(s, ir.Push) else 0)
                nbytes = s.slot.ring.slot_bytes if isinstance(s, ir.Wait) else nbytes
                join(node(source, event.core), node(target, event.core), verb, len(events), nbytes * len(events))
            if event.cores is not None and (multicasts or event.kind != "shared_load"):
                for core, subject, verb in _crossings(event):
                    join(here, node(subject, core), verb, len(events), event.nbytes * len(events))
        for site in scene.culprits:
            blamed = node(site.event.program, site.event.core)
            whole.nodes[blamed]["fault"] = site.text
            for thread in site.waits_for:
                join(blamed, node(thread.program, thread.core), "waits for", 1, 0)
    return whole


def _quoted(text: str) -> str:
    # Graphviz reads entities and backslash escapes inside quotes.
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n") + '"'


def dot(graphs: Sequence[nx.MultiDiGraph[Any]]) -> str:
    lines = ["digraph corelane {", "  rankdir=LR; node [fontname=Helvetica]; edge [fontname=Helvetica, fontsize=10];"]
    for number, one in enumerate(graphs):
        names = {node: f"n{number}_{n}" for n, node in enumerate(one)}
        cores: dict[Core | None, list[str]] = {}
        for node, data in one.nodes(data=True):
            fault = f", color=red, penwidth=2, tooltip={_quoted(data['fault'])}" if "fault" in data else ""
            line = f"{names[node]} [label={_quoted(data['name'])}, shape={_SHAPES[data['kind']]}{fault}];"
            cores.setdefault(data["core"], []).append(line)
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(one.name)};"]
        lines += [f"    {line}" for line in cores.pop(None, [])]
        for (row, column), members in sorted(cores.items()):  # type: ignore[misc]
            lines += [f"    subgraph cluster_{number}_{row}_{column} {{", f'      label="core ({row}, {column})";']
            lines += [*(f"      {line}" for line in members), "    }"]
        for source, target, verb, data in one.edges(keys=True, data=True):
            style = f'label="{verb}", color=red' if verb == "waits for" else f'label="{verb} x{data["count"]}"'
            lines.append(f"    {names[source]} -> {names[target]} [{style}];")
        lines.append("  }")
    return "\n".join([*lines, "}", ""])
