"""The `@autotune` decorator, for explicit kernels and for tile functions of both styles."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from corelane.dataflow.errors import ArgumentError, CompileError
from corelane.dataflow.frontend.builder import caller_span
from corelane.dataflow.frontend.dependencies import fingerprint
from corelane.kernels import Kernel, remember
from corelane.runtime.target import OPTIONS
from corelane.runtime.tensors import adopt, layout_of, library_of
from corelane.search import Config, Rules, Search, Trial

Configs: TypeAlias = Sequence[Config] | Mapping[str, Sequence[Any]]
_SETTINGS = ("grid", "mapping", *OPTIONS)  # that a config may hold beside the function's parameters
_IGNORED = ("timeout", "cache_input_tensors", "early_stop", "early_stop_factor")  # TileLang's
_REMEMBERED = 4096
_inputs: ContextVar[Sequence[Any] | None] = ContextVar("inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tune a lazy tile function on these arguments, where random ones do not suit it."""
    token = _inputs.set(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple | list) else inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass(frozen=True)
class Choice:
    """The config that won for one kind of call, its time in milliseconds, and every trial."""

    config: Config
    latency: float | None
    trials: Sequence[Trial]
    function: Any  # with the config's settings
    keywords: Config  # the config's arguments


@dataclass(eq=False)
class Tuned:
    """A kernel whose parameters, where a call leaves them out, are the fastest of some candidates."""

    function: Any
    configs: Configs | Callable[..., Configs]
    rules: Rules
    mappings: int
    key: Callable[..., object] | None
    do_not_specialize: Sequence[str]
    supply_type: Any
    supply_prog: Callable[..., Sequence[Any]] | None

    def __post_init__(self) -> None:
        self._source = self.function.__wrapped__
        functools.update_wrapper(self, self._source, updated=())
        self._names = list(inspect.signature(self._source).parameters)
        self._is_tile = not isinstance(self.function, Kernel)
        self._choices: dict[object, Choice] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        choice = self.tune(*args, **kwargs)
        if self._is_tile and self.function.is_lazy:
            return self.compile(*args, **kwargs)
        return choice.function(*args, **kwargs, **choice.keywords)

    def compile(self, /, *args: Any, **kwargs: Any) -> Any:
        """A tile function's best kernel, which has `config`, `latency` and `ref_latency`."""
        choice = self.tune(*args, **kwargs)
        kernel = choice.function.compile(*args, **kwargs, **choice.keywords)
        if choice.trials and kernel.config != choice.config:
            kernel.config, kernel.latency, rules = dict(choice.config), choice.latency, self.rules
            if rules.ref_prog:
                inputs = self._tile_inputs(kernel, self._given(args, kwargs))
                kernel.ref_latency = kernel.get_profiler().do_bench(
                    rules.ref_prog, rules.warmup, rules.rep, 0, 0, inputs
                )
        return kernel

    def _given(self, args: Sequence[Any], kwargs: Config) -> dict[str, Any]:
        return {**dict(zip(self._names, args, strict=False)), **kwargs}

    def tune(self, /, *args: Any, **kwargs: Any) -> Choice:
        """The choice for these arguments, which are left as they are. It is made once, and remembered on disk."""
        given = self._given(args, kwargs)
        if self.key:
            key: object = (*given, fingerprint(self.key(*args, **kwargs)))
        else:
            key = tuple((name, name in self.do_not_specialize or self._kind(name, x)) for name, x in given.items())
        choice = self._choices.get(key)
        if choice is None:
            remember(self._choices, key, choice := self._choose(args, kwargs, given), _REMEMBERED)
        return choice

    def _kind(self, name: str, value: Any) -> object:
        if library := library_of(value := adopt(value)):
            return library.key(value)
        at_launch = getattr(self.function, "_at_launch", ())
        return (at_launch and name in self._names and at_launch[self._names.index(name)]) or fingerprint(value)

    def _candidates(self, args: Sequence[Any], kwargs: Config, given: Config) -> list[Config]:
        configs = self.configs(*args, **kwargs) if callable(self.configs) else self.configs
        if isinstance(configs, Mapping):
            configs = [dict(zip(configs, values, strict=True)) for values in itertools.product(*configs.values())]
        if not configs:
            raise ArgumentError("there are no configs to choose from", caller_span())
        for name in {name for config in configs for name in config} - {*self._names, *_SETTINGS, "pass_configs"}:
            raise ArgumentError(
                f"a config sets `{name}`, and `{self._source.__name__}` has no such parameter", caller_span()
            )
        return [{n: v for n, v in config.items() if n not in given and n != "pass_configs"} for config in configs]

    def _split(self, config: Config) -> tuple[Any, Config]:
        settings = {name: value for name, value in config.items() if name not in self._names}
        keywords = {name: value for name, value in config.items() if name in self._names}
        return self.function.using(**settings) if settings else self.function, keywords

    def _variants(self, config: Config) -> list[Config]:
        """The winner under the mappings that the compiler ranked next."""
        mapping = config.get("mapping", self.function.options.mapping if self._is_tile else "none") or {}
        places = range(2, self.mappings + 1) if isinstance(mapping, Mapping) else ()
        return [{**config, "mapping": {**mapping, "candidate": place}} for place in places]

    def _tile_inputs(self, kernel: Any, given: Config) -> Sequence[Any]:
        passed = kernel._executable.passed
        if self.supply_prog:
            return self.supply_prog([parameter.type for parameter in passed])
        if (chosen := _inputs.get()) is not None:
            return chosen
        if not self.function.is_lazy and all(parameter.name in given for parameter in passed):
            return [given[parameter.name] for parameter in passed]
        profiler = kernel.get_profiler(self.supply_type) if self.supply_type else kernel.get_profiler()
        return list(profiler._get_inputs())

    def _choose(self, args: Sequence[Any], kwargs: Config, given: Config) -> Choice:
        configs = self._candidates(args, kwargs, given)
        if not any(configs) and self.mappings == 1:
            return Choice({}, None, (), self.function, {})

        def make(config: Config) -> Any:
            function, keywords = self._split(config)
            if self._is_tile:
                return function.compile(*args, **kwargs, **keywords)
            return lambda *values: function(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)), **keywords
            )

        def inputs(first: Any) -> Sequence[Any]:
            return self._tile_inputs(first, given) if self._is_tile else [*args, *kwargs.values()]

        # The first config's IR, which is in the key too, may not show the code that other configs reach.
        identity = [inspect.getsource(self._source), self.mappings, self.key(*args, **kwargs) if self.key else None]
        if not self.key:
            identity += [layout_of(x)[:4] for x in map(adopt, given.values()) if library_of(x)]
        search = Search(self._source.__name__, make, inputs, self.rules)
        best = search.best(configs, self._variants, repr(identity))
        return Choice(best.config, best.latency, search.trials, *self._split(best.config))


def autotune(
    *,
    configs: Configs | Callable[..., Configs] = ({},),
    mappings: int = 1,
    key: Callable[..., object] | None = None,
    do_not_specialize: Sequence[str] | None = None,
    supply_type: object = None,
    supply_prog: Callable[..., Sequence[Any]] | None = None,
    **rules: Any,
) -> Callable[[Any], Tuned]:
    """Goes above `@kernel` or `@jit`. docs/tuning.md describes the keywords."""
    chosen = {name: value for name, value in rules.items() if name not in _IGNORED}
    if unknown := sorted(chosen.keys() - {field.name for field in fields(Rules)}):
        raise ArgumentError(f"autotune has no keyword `{unknown[0]}`", caller_span())
    if mappings < 1 or (chosen.get("keep") is not None and chosen["keep"] < 1):
        raise ArgumentError("`keep` and `mappings` must be at least 1", caller_span())

    def decorate(function: Any) -> Tuned:
        if not isinstance(function, Kernel) and not hasattr(function, "is_lazy"):
            raise CompileError("@autotune goes above @kernel or @jit", caller_span())
        return Tuned(
            function, configs, Rules(**chosen), mappings, key, do_not_specialize or (), supply_type, supply_prog
        )

    return decorate
