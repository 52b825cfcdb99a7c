"""Proves a launch for every value of its data, by finding states that cover all that it can come to.

The threads run in one order, with symbols for loaded values. Loads of one element of a tensor that the launch does not
write give one symbol, and a value keeps its symbol through rings, copies and pipes. When no thread can go on, one
question about the data is answered in each possible way, for all the threads that ask it. States that meet again are
joined. A state that comes back to where an earlier one stood is joined with that, and followed from there again, until
the join covers what it leads to. That is an induction over the iterations.

Each step checks that no other order could make a difference to it, so one order stands for them all. This never finds
a fault: whatever it cannot rule out is a doubt.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import NOTHING_KNOWN
from corelane.dataflow.checker.symbolic.running import Runner
from corelane.dataflow.checker.symbolic.states import Outline, Progress, State, joined
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.threads import Setting, ThreadView
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.stepping.events import Thread
from corelane.dataflow.stepping.wording import place

_MOST_WIDENINGS = 12
_MANY_CONDITIONS = 16


@dataclass(slots=True, eq=False)
class _Visit:
    """A state that has been followed, in the tree of dominators."""

    key: Hashable
    parent: _Visit | None
    depth: int
    sources: list[State]  # that it is the join of: the first to get here, and those that came back
    state: State
    outline: Outline | None = None

    def dominates(self, other: _Visit | None) -> bool:
        while other is not None and other.depth > self.depth:
            other = other.parent
        return other is self


class Exploration:
    """Its methods raise Inconclusive where there is no proof."""

    def __init__(self, setting: Setting, threads: Sequence[Thread]) -> None:
        """The threads are numbered from zero."""
        self.setting, self.threads = setting, threads
        self.runner = Runner(setting, threads)
        self.pending: dict[Hashable, list[tuple[State, _Visit | None]]] = {}  # each with the visit that it came from
        self.positions: dict[Hashable, list[tuple[int, ...]]] = {}
        self.latest: dict[Hashable, _Visit] = {}
        self.has_ended = False

    def prove(self, inputs: Sequence[Mapping[Hashable, Value]]) -> None:
        """`inputs` has each thread's parameters and core."""
        self.setting.knowledge.together = set(self.threads)
        self._arrive(self._start(inputs), None)
        while self.pending:
            self.setting.budget.spend(len(self.pending) // 8)
            key = min(self.pending, key=self.positions.__getitem__)  # so that all the ways to a state get there first
            visit: _Visit | None = self._visit(key, self.pending.pop(key))
            while visit is not None:
                self.latest[visit.key] = visit
                visit = next(
                    filter(None, (self._arrive(state, visit) for state in self._successors(visit.state))), None
                )
        if not self.has_ended:
            raise Inconclusive("it never ends")

    def _start(self, inputs: Sequence[Mapping[Hashable, Value]]) -> State:
        setting, threads = self.setting, []
        for thread, given in zip(self.threads, inputs, strict=True):
            code = setting.code[thread.program]
            live = code.instructions[0].live if code.instructions else ()
            variables = (var for var in live if isinstance(var, ir.Var))
            threads.append(Progress({var: setting.terms.constant(ex.const(0, var.dtype)) for var in variables}))
            threads[-1].values.update(given)
        state = State(threads, NOTHING_KNOWN, unaware=dict.fromkeys(self.threads, 0), moved=set(range(len(threads))))
        state.numbers = {(ring, core): 0 for ring in setting.relevance.numbered for core in self.runner.on_core}
        self.runner.signals.start(state)
        self.runner.run(state, self.threads)
        return state

    # Joining.

    def _join(self, states: Sequence[State], widening: bool) -> tuple[State, Outline]:
        self.setting.budget.spend(len(states) * (2 + (len(self.threads) + len(states[0].numbers)) // 16))
        return joined(states, self.setting.terms, widening)

    def _visit(self, key: Hashable, arrivals: list[tuple[State, _Visit | None]]) -> _Visit:
        state, parent = arrivals[0]
        if len(arrivals) > 1:
            state = self._join([each for each, _ in arrivals], False)[0]
            for _, source in arrivals:
                while parent is not None and not parent.dominates(source):
                    parent = parent.parent
        if len(state.conditions.known) > _MANY_CONDITIONS:
            self.setting.budget.spend(len(self.threads) // 4)
            state.drop_idle_conditions()
        return _Visit(key, parent, parent.depth + 1 if parent else 0, [state], state)

    def _arrive(self, state: State, source: _Visit | None) -> _Visit | None:
        """If the state has come back to a visit that does not cover it, give the one that takes that visit's place."""
        if all(progress.question is None for progress in state.threads):
            self._finish(state)
            return None
        key = state.key()
        self.setting.budget.spend(1 + len(self.threads) // 16)
        if (earlier := self.latest.get(key)) is None or not earlier.dominates(source):
            self.pending.setdefault(key, []).append((state, source))
            self.positions[key] = [progress.position for progress in state.threads]
            return None
        earlier.outline = earlier.outline or self._join(earlier.sources, True)[1]
        wider, outline = self._join([*earlier.sources, state], True)
        if outline == earlier.outline:
            return None
        if len(earlier.sources) > _MOST_WIDENINGS:
            raise Inconclusive("its loops do not settle")
        for other, arrivals in list(self.pending.items()):  # the wider state leads to all that came from the earlier
            arrivals[:] = [each for each in arrivals if not earlier.dominates(each[1])]
            if not arrivals:
                del self.pending[other]
        return _Visit(key, earlier.parent, earlier.depth, [*earlier.sources, state], wider, outline)

    def _finish(self, state: State) -> None:
        for thread, progress in zip(self.threads, state.threads, strict=True):
            if (instruction := self.runner.instruction(state, thread)) is not None:
                raise Inconclusive(f"{place(thread)} may wait for ever at {instruction.statement.span}")
            for flight in progress.flights:
                raise Inconclusive(f"{place(thread)} may never wait for the transfer of {flight.statement.span}")
        for declared in self.setting.launch.rings:
            for core in self.runner.on_core:
                if (ring := state.discrete.get((declared, core))) and ring.waited < ring.pushed:
                    raise Inconclusive(f"a block that is pushed to `{declared.name}` on core {core} may never be taken")
        self.has_ended = True

    # Deciding.

    def _successors(self, state: State) -> Iterator[State]:
        asking = self._next_to_ask(state)
        first, state = asking[0], state.copy(state.conditions)
        instruction, view = self.runner.instruction(state, first), ThreadView(self.setting, state, first)
        assert instruction is not None
        question = self.runner.question(view, instruction)
        try:
            cases = list(state.conditions.cases(question))
        except OverflowError:
            raise view.doubt(instruction.statement, "use any number as a core or an amount") from None
        self.runner.rest(state)
        for conditions, answer in cases:
            case, woken = state.copy(conditions), asking[1:]
            self.setting.budget.spend(1 + len(self.threads) // 16)
            for thread, progress in zip(self.threads, state.threads, strict=True):
                if (
                    progress.question
                    and thread not in asking
                    and not all(isinstance(v, int) for v in progress.question)
                ):
                    woken += [thread] * all(conditions.constant(value) is not None for value in progress.question)
            self.runner.run(case, woken, first, answer)
            yield case

    def _next_to_ask(self, state: State) -> list[Thread]:
        """The threads of one question. Any would be sound, but one that comes too early lets threads drift apart."""
        groups: dict[Hashable, list[Thread]] = {}
        for thread, progress in zip(self.threads, state.threads, strict=True):
            if progress.question is None:
                continue
            instruction = self.runner.instruction(state, thread)
            assert instruction is not None
            if not progress.question:  # a join has changed its values
                view = ThreadView(self.setting, state.copy(state.conditions), thread)
                progress.question = self.runner.question(view, instruction)
                self.setting.budget.spend(1)
            topic: Hashable = tuple([atom for value in progress.question for atom, _ in sums.parts(value)[0]])
            if not topic and instruction.kind == "test":
                topic = sums.sub(*(progress.values[instruction.statement, part] for part in ("stop", "at")))
            groups.setdefault(topic, []).append(thread)
        return min(groups.values(), key=lambda group: self._earliness(state, group))

    def _earliness(self, state: State, group: Sequence[Thread]) -> tuple[bool, bool, int]:
        """Whether some partner has yet to ask, whether other cores take part, and how far out in the loops it is."""
        ends, depth = set(), 0
        for thread in group:
            instruction = self.runner.instruction(state, thread)
            assert instruction is not None
            depth = max(depth, instruction.depth)
            ends |= {(what, isinstance(what, ir.Ring) and thread.core, gives) for what, gives in instruction.ends}
        lacking = any((what, core, not gives) not in ends for what, core, gives in ends)
        return lacking, any(not core for _, core, _ in ends), -depth
