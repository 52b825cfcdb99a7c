"""The `@autotune` decorator, for explicit kernels and for tile functions of both styles."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from corelane.dataflow.errors import ArgumentError, CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.guards.fingerprints import fingerprint
from corelane.dataflow.frontend.guards.guards import UNGUARDED, Guards
from corelane.kernels.explicit import Kernel
from corelane.kernels.pickling import LikeAFunction
from corelane.runtime.dispatch.dynamo import untraced
from corelane.runtime.dispatch.variants import SIMPLE, call_key, remember
from corelane.runtime.driver.session import current_session
from corelane.runtime.memory.tensors import adopt, layout_of, library_of
from corelane.runtime.targets.registry import TARGETS
from corelane.tuning.search import Config, Rules, Trial, Tuner

Configs: TypeAlias = Sequence[Config] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Choice:
    """The config that won for one kind of call, its time in milliseconds, and every trial."""

    config: Config
    latency: float | None
    trials: Sequence[Trial]
    function: Any  # with the config's settings
    keywords: Config  # the config's arguments


@dataclass(eq=False)
class Tuned(LikeAFunction):
    """A kernel whose parameters, where a call leaves them out, are the fastest of some candidates."""

    function: Any
    configs: Configs | Callable[..., Configs]
    rules: Rules
    mappings: int = 1
    key: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        self._is_tile = hasattr(self.function, "is_lazy")
        if not self._is_tile and not isinstance(self.function, Kernel):
            raise CompileError("@autotune goes above @kernel or @jit", caller_span())
        if self.mappings > 1 and not self._is_tile:
            raise ArgumentError("only a tile function has `mappings` to try", caller_span())
        self._source = self.function.__wrapped__
        functools.update_wrapper(self, self._source, updated=())
        self._parameters = inspect.signature(self._source).parameters
        at_launch = getattr(self.function, "at_launch", ())  # a lazy function has none
        self._unspecialised = set(itertools.compress(self._parameters, at_launch))
        self._choices: dict[object, tuple[Choice, Guards, object]] = {}  # each with its configs' fingerprint

    def __repr__(self) -> str:
        return f"<autotuned {self.function!r}>"

    @untraced
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_tile and self.function.is_lazy:
            return self.compile(*args, **kwargs)
        choice = self.tune(*args, **kwargs)
        return choice.function(*args, **kwargs, **choice.keywords)

    def compile(self, /, *args: Any, **kwargs: Any) -> Any:
        """A tile function's best kernel, which has `config`, `latency` and `ref_latency`."""
        if not self._is_tile:
            raise ArgumentError("only a tile function has `compile`", caller_span(), "Use `tune`, or call it.")
        choice, rules = self.tune(*args, **kwargs), self.rules
        kernel = choice.function.compile(*args, **kwargs, **choice.keywords)
        if choice.trials and kernel.config != choice.config:
            kernel.config, kernel.latency = dict(choice.config), choice.latency
            if rules.ref_prog:
                inputs = self._tile_inputs(kernel, self._given(args, kwargs))
                profiler = kernel.get_profiler()
                kernel.ref_latency = profiler.do_bench(rules.ref_prog, rules.warmup, rules.rep, input_tensors=inputs)
        return kernel

    def tune(self, /, *args: Any, **kwargs: Any) -> Choice:
        """The choice for these arguments, which are left as they are. It is made once, and remembered on disk."""
        given = self._given(args, kwargs)
        if self.key:
            key: object = (*given, fingerprint(self.key(*args, **kwargs)), current_session().defaults.key)
        else:
            values = [value for name, value in given.items() if name not in self._unspecialised]
            key = call_key(values, itertools.repeat(False), SIMPLE, tuple(given), {})
        choice, guards, offered = self._choices.get(key) or (None, UNGUARDED, None)
        if choice is None or not guards.hold():
            guards = Guards([self.configs], {}, {}, caller_span()) if callable(self.configs) else UNGUARDED
            listed = _listed(self.configs(*args, **kwargs) if callable(self.configs) else self.configs)
            if offered != (offered := fingerprint(listed)) or choice is None:
                choice = self._choose(listed, args, kwargs, given)
            # Configs that are drawn at random must not start a search on every call.
            remember(self._choices, key, (choice, guards if guards.hold() else UNGUARDED, offered))
        return choice

    def _given(self, args: Sequence[Any], kwargs: Config) -> dict[str, Any]:
        return {**dict(zip(self._parameters, args, strict=False)), **kwargs}

    def _candidates(self, configs: Sequence[Config], given: Config) -> list[Config]:
        """The configs, without what the call has settled."""
        settable = [*self._parameters, "mapping" if self._is_tile else "grid"]
        others = (name for config in configs for name in config if name not in settable)
        for name in (name for name in others if name not in TARGETS.options()):
            message = f"a config sets `{name}`, and `{self._source.__name__}` has no such parameter"
            raise ArgumentError(message, caller_span(), f"It may set {', '.join([*settable, *TARGETS.options()])}.")
        return [{name: value for name, value in config.items() if name not in given} for config in configs]

    def _split(self, config: Config) -> tuple[Any, Config]:
        """The function with the config's settings, and the config's arguments."""
        settings = {name: value for name, value in config.items() if name not in self._parameters}
        keywords = {name: value for name, value in config.items() if name in self._parameters}
        return self.function.using(**settings) if settings else self.function, keywords

    def _variants(self, config: Config) -> list[Config]:
        """The winner under the mappings that the compiler ranked next."""
        if self.mappings == 1:
            return []
        mapping = config.get("mapping", self.function.options.mapping) or {}
        if not isinstance(mapping, Mapping):  # a serial or a placed program has only one
            return []
        return [{**config, "mapping": {**mapping, "candidate": place}} for place in range(2, self.mappings + 1)]

    def _tile_inputs(self, kernel: Any, given: Config) -> Sequence[Any]:
        """What to try a tile function's kernel on: the call's own arguments, if they are all there."""
        defaults = {name: each.default for name, each in self._parameters.items() if each.default is not each.empty}
        known, names = {**defaults, **given}, [parameter.name for parameter in kernel.executable.passed]
        if not self.function.is_lazy and all(name in known for name in names):
            return [known[name] for name in names]
        return self._made_up_inputs(kernel)

    def _made_up_inputs(self, kernel: Any) -> Sequence[Any]:
        return list(kernel.get_profiler()._get_inputs())

    def _choose(self, listed: Sequence[Config], args: Sequence[Any], kwargs: Config, given: Config) -> Choice:
        configs = self._candidates(listed, given)
        if not any(configs) and self.mappings == 1:
            return Choice({}, None, (), self.function, {})

        def make(config: Config) -> Any:
            function, keywords = self._split(config)
            if self._is_tile:
                return function.compile(*args, **kwargs, **keywords)
            return functools.partial(function, **keywords)

        def inputs(first: Any) -> Sequence[Any]:
            return self._tile_inputs(first, given) if self._is_tile else [*args, *kwargs.values()]

        if self.key:
            call = self.key(*args, **kwargs)
        else:
            call = [layout_of(x)._replace(writable=True) for x in map(adopt, given.values()) if library_of(x)]
        # The first config's IR, which is in the key too, may not show the code that other configs reach.
        identity = repr([inspect.getsource(self._source), self.mappings, call])
        search = Tuner(self._source.__name__, make, inputs, () if self._is_tile else list(kwargs), self.rules)
        best = search.best(configs, self._variants, identity)
        return Choice(best.config, best.latency, search.trials, *self._split(best.config))


def _listed(configs: object) -> list[Config]:
    if isinstance(configs, Mapping):
        for name, values in configs.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise ArgumentError(f"`{name}` needs a list of values to try, not {values!r}", caller_span())
        configs = [dict(zip(configs, values, strict=True)) for values in itertools.product(*configs.values())]
    if not isinstance(configs, Sequence) or not all(isinstance(config, Mapping) for config in configs):
        raise ArgumentError("`configs` is a list of dicts, or a dict of lists", caller_span())
    if not configs:
        raise ArgumentError("there are no configs to choose from", caller_span())
    return list(configs)


def autotune(
    *,
    configs: Configs | Callable[..., Configs] = ({},),
    keep: int | None = Rules.keep,
    mappings: int = 1,
    key: Callable[..., object] | None = None,
    ref_prog: Callable[..., Any] | None = None,
    rtol: float = Rules.rtol,
    atol: float = Rules.atol,
    skip_check: bool = False,
    warmup: float = Rules.warmup,
    rep: float = Rules.rep,
    cache: bool = True,
) -> Callable[[Any], Tuned]:
    """Goes above `@kernel` or `@jit`. docs/tuning.md describes the keywords."""
    if mappings < 1 or (keep is not None and keep < 1):
        raise ArgumentError("`keep` and `mappings` must be at least 1", caller_span())
    rules = Rules(keep, warmup, rep, ref_prog, rtol=rtol, atol=atol, skip_check=skip_check, cache=cache)
    return lambda function: Tuned(function, configs, rules, mappings, key)
