"""Finding the fastest of some kernels that should all do the same: compile, predict, prune, check, time, remember."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from corelane.dataflow.errors import CompileError, Error, warn
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir import walk
from corelane.inspection.checking import first_launch
from corelane.kernels.explicit import results_of
from corelane.progress import tracked
from corelane.runtime import cache
from corelane.runtime.cache import Artifact
from corelane.runtime.driver import pipeline
from corelane.runtime.driver.session import session
from corelane.runtime.memory.tensors import adopt, as_array, layout_of, library_of
from corelane.tuning import stopwatch

Config = Mapping[str, Any]
_FORMAT = "tuning 1"
_EVENTS = 4000  # that a prediction steps before it extrapolates


@dataclass(frozen=True)
class Rules:
    """How candidates are pruned, checked and timed. The names are TileLang's; docs/tuning.md has the public ones."""

    keep: int | None = 8
    warmup: float = 25
    rep: float = 100
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.0
    skip_check: bool = False
    cache: bool = True


@dataclass(eq=False)
class Trial:
    """One config, and what became of it. Times are in milliseconds."""

    config: Config
    outcome: str = "untried"  # or "timed", "remembered", "pruned", "repeat", "failed: ..." or "wrong: ..."
    predicted: float | None = None
    latency: float | None = None


@dataclass(eq=False)
class _Entrant:
    trial: Trial
    run: Callable[..., Any]
    compiled: pipeline.Compiled
    scalars: Sequence[int | float]
    written: list[int]  # places among the inputs
    unread: list[int]  # those of them whose old values do not matter


def _copy_of(tensor: Any) -> Any:
    """A tensor with the same layout and values."""
    if hasattr(tensor, "new_empty_strided"):
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
    array = as_array(tensor)
    start, end = layout_of(array).reach
    twin = np.ndarray(array.shape, array.dtype, np.empty(end - start, np.uint8), -start, array.strides)
    twin[...] = array
    return twin


def _values(tensor: Any) -> np.ndarray[Any, Any]:
    return np.asarray(tensor.detach().cpu().double() if hasattr(tensor, "detach") else as_array(tensor), np.float64)


class Tuner:
    """`make(config)` gives a kernel, and `supply` gives arguments for the first. No trial changes those.

    The last of them are passed by name, if there are `keywords`.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[Config], Any],
        supply: Callable[[Any], Sequence[Any]],
        keywords: Sequence[str],
        rules: Rules,
    ) -> None:
        self.name, self._make, self._supply, self._keywords, self._rules = name, make, supply, keywords, rules
        self._inputs: list[Any] = []
        self.trials: list[Trial] = []
        self._seen: set[object] = set()
        self._wanted: list[Any] | None = None

    def best(self, configs: Sequence[Config], variants: Callable[[Config], list[Config]], identity: str) -> Trial:
        """The fastest of the configs and of its winner's `variants`. `identity` keys the answer on disk."""
        with session(observers=()):  # trials are not the script's launches, so no command hears of them
            first = next(filter(None, map(self._entered, configs)), None)  # the rest wait until the cache has missed
            if first is None:
                raise self._nothing_works()
            name = self._key(first, configs, identity)
            if self._rules.cache and (entry := cache.fetch(name)):
                config = configs[entry.facts["config"]]
                config = [config, *variants(config)][entry.facts["variant"]]
                self.trials = [Trial(config, "remembered", latency=entry.facts["latency"])]
                return self.trials[0]
            self._wanted = self._expected(first)
            rest = map(self._entered, tracked(configs[len(self.trials) :], f"Compiling {self.name}"))
            leader = self._fastest(self._pruned([first, *filter(None, rest)]))
            others = variants(leader.config)
            winner = self._fastest(list(filter(None, map(self._entered, others))))
        self._warn()
        if self._rules.cache:
            places = configs.index(leader.config), [leader.config, *others].index(winner.config)
            cache.store(name, Artifact({}, {"config": places[0], "variant": places[1], "latency": winner.latency}))
        return winner

    def _call(self, run: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], Any]:
        count = len(inputs) - len(self._keywords)
        return partial(run, *inputs[:count], **dict(zip(self._keywords, inputs[count:], strict=True)))

    def _entered(self, config: Config) -> _Entrant | None:
        self.trials.append(trial := Trial(config))
        try:
            run = self._make(config)
            self._inputs = self._inputs or [adopt(value) for value in self._supply(run)]
            launch = first_launch(self._call(run, self._inputs))
        except (Error, AssertionError) as error:
            trial.outcome = f"failed: {type(error).__name__}: {error}"
            return None
        compiled = launch.compiled
        if (kernel := (compiled.text, repr(compiled.settings.options))) in self._seen:
            trial.outcome = "repeat"  # it differs from another only in hints
            return None
        self._seen.add(kernel)
        statements = [s for each in compiled.kernel.launches for s in walk.launch_statements(each)]
        read = {memory for statement in statements for memory in walk.reads(statement)}
        written, unread = [], []
        for n, value in enumerate(self._inputs):
            # One object may be passed twice. One that reaches the kernel as a view or as shards may be written.
            roles = {t for t, passed in zip(compiled.kernel.tensors, launch.tensors, strict=True) if passed is value}
            if library_of(value) and (not roles or not roles.isdisjoint(compiled.written)):
                written.append(n)
                unread += [n] if roles and roles.isdisjoint(read) else []
        return _Entrant(trial, run, compiled, launch.scalars, written, unread)

    def _key(self, first: _Entrant, configs: Sequence[Config], identity: str) -> str:
        compiled, rules = first.compiled, self._rules
        machine = compiled.runs_on.name, compiled.runs_on.fingerprint(), compiled.mesh, compiled.settings.options
        threads = os.cpu_count(), os.environ.get("CORELANE_NUM_THREADS")
        checks = rules.keep, rules.rtol, rules.atol, rules.max_mismatched_ratio, rules.skip_check
        references = [getattr(f, "__qualname__", bool(f)) for f in (rules.ref_prog, rules.manual_check_prog)]
        return cache.key(_FORMAT, identity, compiled.text, repr((configs, machine, threads, checks, references)))

    def _predict(self, entrant: _Entrant) -> None:
        from corelane.dataflow.stepping import named_scalars
        from corelane.dataflow.stepping.events import DependsOnData
        from corelane.runtime.driver.predictions import predict

        kernel = entrant.compiled.kernel
        with contextlib.suppress(Error, DependsOnData):
            scalars = named_scalars(kernel, entrant.scalars)
            fidelity = entrant.compiled.settings.options.get("fidelity") if entrant.compiled.mesh.tiled else None
            found = predict(kernel, entrant.compiled.mesh, scalars, fidelity=fidelity, events=_EVENTS)
            seconds = found.seconds or found.cycles * 1e-9  # a mesh with no clock counts as 1 GHz
            entrant.trial.predicted = seconds * 1e3

    def _pruned(self, entrants: list[_Entrant]) -> list[_Entrant]:
        """Those that the timing model likes best, and those that it cannot judge."""
        keep = self._rules.keep
        if keep is None or len(entrants) <= keep:
            return entrants
        for entrant in tracked(entrants, f"Predicting {self.name}"):
            self._predict(entrant)
        judged = [entrant.trial for entrant in entrants if entrant.trial.predicted is not None]
        for trial in sorted(judged, key=lambda trial: trial.predicted or 0)[keep:]:
            trial.outcome = "pruned"
        return [entrant for entrant in entrants if entrant.trial.outcome != "pruned"]

    def _fresh(self, entrant: _Entrant) -> list[Any]:
        """The inputs, with copies of those that are written. An object that is passed twice gets one copy."""
        copies = {id(self._inputs[n]): _copy_of(self._inputs[n]) for n in entrant.written}
        inputs = [copies.get(id(value), value) for value in self._inputs]
        for n in entrant.unread:  # it may hold the right answer already, which would hide a kernel that writes nothing
            inputs[n][...] = math.nan if layout_of(inputs[n]).dtype.is_float else 1
        return inputs

    def _results(self, entrant: _Entrant) -> list[Any]:
        """What one run returns, and then what it wrote."""
        inputs = self._fresh(entrant)
        return results_of(self._call(entrant.run, inputs)()) + [inputs[n] for n in entrant.written]

    def _expected(self, first: _Entrant) -> list[Any] | None:
        if self._rules.skip_check:
            return None
        if self._rules.ref_prog is None:
            return self._results(first)
        wanted = results_of(self._rules.ref_prog(*self._fresh(first)))
        if not wanted:
            raise CompileError("`ref_prog` must return the right results", caller_span())
        return wanted

    def _check(self, found: list[Any], wanted: list[Any]) -> None:
        rules = self._rules
        if rules.manual_check_prog:
            rules.manual_check_prog(found[: len(wanted)], wanted)
            return
        if len(found) < len(wanted):
            raise AssertionError(f"it has {len(found)} results, not {len(wanted)}")
        for n, (ours, theirs) in enumerate(zip(map(_values, found), map(_values, wanted), strict=False)):
            if ours.shape != theirs.shape:
                raise AssertionError(f"result {n} has shape {ours.shape}, not {theirs.shape}")
            wrong = np.count_nonzero(~np.isclose(ours, theirs, rules.rtol, rules.atol, equal_nan=True))
            if wrong > ours.size * rules.max_mismatched_ratio:
                raise AssertionError(f"{wrong} of the {ours.size} elements of result {n} differ")

    def _time(self, entrant: _Entrant) -> float:
        if not entrant.compiled.runs_on.has_clock:
            self._predict(entrant)
            return entrant.trial.predicted or math.inf
        call, rules = self._call(entrant.run, self._fresh(entrant)), self._rules
        return float(stopwatch.do_bench(call, rules.warmup, rules.rep, return_mode="median"))

    def _fastest(self, entrants: Sequence[_Entrant]) -> Trial:
        """Try these, and give the best trial so far."""
        for entrant in tracked(entrants, f"Timing {self.name}"):
            trial = entrant.trial
            try:
                if self._wanted is not None:
                    self._check(self._results(entrant), self._wanted)
                trial.latency, trial.outcome = self._time(entrant), "timed"
            except AssertionError as error:
                trial.outcome = f"wrong: {error}"
            except Error as error:
                trial.outcome = f"failed: {type(error).__name__}: {error}"
        timed = [trial for trial in self.trials if trial.outcome == "timed"]
        if not timed:
            raise self._nothing_works()
        return min(timed, key=lambda trial: trial.latency or 0)

    def _nothing_works(self) -> CompileError:
        tried = [trial for trial in self.trials if trial.outcome not in ("pruned", "repeat")]
        reasons = "\n".join(f"{dict(trial.config)} {trial.outcome}" for trial in tried[:3])
        return CompileError(f"none of the {len(tried)} configs tried for `{self.name}` works\n{reasons}", caller_span())

    def _warn(self) -> None:
        if wrong := [trial for trial in self.trials if trial.outcome.startswith("wrong")]:
            span, judge = caller_span(), "the reference" if self._rules.ref_prog else "the first"
            message = f"{len(wrong)} configs of `{self.name}` disagree with {judge}, and were dropped"
            example = f"{dict(wrong[0].config)} is {wrong[0].outcome}"
            warn(f"{message}: {example}", span)
