"""A trace is reused only for values that are known to be unchanged, and then it always is."""

import abc
import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import decimal
import enum
import fractions
import functools
import gc
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import sys
import threading
import time
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
import torch

import corelane as cl
import corelane.tile as T
from corelane.compat.ttlang import ttl_api
from corelane.dataflow.frontend.guards.reach import Reach
from corelane.runtime.driver.pipeline import Compiled

SCALE, SIZE = 1, 2
TABLE = {"scale": 1}
LOG = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def _own_globals(monkeypatch):
    for name, value in (("SCALE", 1), ("SIZE", 2)):
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setitem(TABLE, "scale", 1)


def counted(monkeypatch, kind):
    made, original = [], kind.__init__
    monkeypatch.setattr(kind, "__init__", lambda self, *args: made.append(None) or original(self, *args))
    return made


@pytest.fixture
def traces(monkeypatch):
    return counted(monkeypatch, Reach)


def explicit(read, target="interpreter"):
    """A function of `read`'s argument that gives what a kernel makes of its result."""

    @cl.kernel(grid=(1, 1), target=target, check=False)
    def kernel(out, argument):
        value = read(argument)

        @cl.compute
        def write():
            out[0] = value

    return functools.partial(written, kernel)


def eager(read, target="interpreter"):
    @T.jit(target=target, mapping="serial", check=False)
    def kernel(out, argument):
        out: T.Tensor((1,), "float64")
        value = read(argument)
        with T.Kernel(1):
            out[0] = value

    return functools.partial(written, kernel)


def lazy(read, target="interpreter"):
    @T.jit(target=target, mapping="serial", check=False)
    def make(argument):
        value = read(argument)

        @T.prim_func
        def kernel(out: T.Tensor((1,), "float64")):
            with T.Kernel(1):
                out[0] = value

        return kernel

    return functools.partial(written, lambda out, argument: make(argument)(out))


def written(kernel, argument=None):
    kernel(out := torch.full((1,), -99.0, dtype=torch.float64), argument)
    return out.item()


@dataclasses.dataclass(slots=True, frozen=True)
class Base:
    scale: int


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen(Base):
    bias: int = 0


@dataclasses.dataclass
class Plain:
    scale: int
    tiles: list = dataclasses.field(default_factory=list)

    @property
    def doubled(self):
        return 2 * self.scale

    def save(self, path):
        path.write_text(f"{self} at {time.time()}")


class Pair(typing.NamedTuple):
    scale: int
    bias: int = 0


class Mode(enum.Enum):
    ONE, TWO, THREE = 1, 2, 3


class Private:
    __slots__ = ("__scale",)

    def __init__(self, scale):
        self.__scale = scale

    def get(self):
        return self.__scale


class Abstract(abc.ABC):
    @abc.abstractmethod
    def get(self): ...


class Concrete(Abstract):
    def __init__(self, scale):
        self.scale, self.lock, self.log = scale, threading.Lock(), LOG

    def get(self):
        return self.scale


def tagged(base, *args):
    kind = type("Tagged", (base,), {})

    def make(scale):
        value = kind(*args)
        value.scale = scale
        return value

    return make


def nested(scale):
    return functools.reduce(lambda inner, _: [inner], range(2000), scale)


def innermost(value):
    while isinstance(value, list):
        (value,) = value
    return value


def cyclic(scale):
    value = [scale]
    value.append(value)
    return value


def scale_of(value):
    return value.scale


def first(value):
    return float(next(iter(value)))


ARGUMENTS = {
    "inherited slots": (Frozen, scale_of),
    "dataclass": (Plain, lambda c: c.doubled),
    "replaced dataclass": (Plain, lambda c: dataclasses.replace(c, tiles=[1]).scale),
    "named tuple": (Pair, scale_of),
    "enum": (Mode, lambda mode: mode.value + (mode is Mode.TWO)),
    "private slot": (Private, lambda c: c.get()),
    "namespace": (lambda n: argparse.Namespace(scale=n, file=sys.stdin), scale_of),
    **{f"{base.__name__} subclass": (tagged(base), scale_of) for base in (dict, list, tuple, int, float, str, set)},
    "slice": (lambda n: slice(0, n), lambda c: c.stop),
    "equal ranges": (lambda n: range(n, n), lambda c: c.start),
    "order of a dict": (lambda n: dict.fromkeys(sorted((1, 2, 3), key=n.__ne__)), first),
    "length of a deque": (lambda n: collections.deque(maxlen=n), lambda c: c.maxlen),
    "default of a dict": (lambda n: collections.defaultdict(functools.partial(int, n)), lambda c: c.default_factory()),
    "proxy": (lambda n: types.MappingProxyType({n: 0}), first),
    "view": (lambda n: {0: n}.values(), first),
    "bytearray": (lambda n: bytearray([n]), first),
    "array": (lambda n: array.array("d", [n]), first),
    "small arrays": (lambda n: (np.full(3, n), torch.full((3,), n)), lambda c: float(c[0][0] + c[1][0])),
    "array of objects": (lambda n: (np.array([Base(n)]),), lambda c: c[0][0].scale),
    "numpy scalar": (np.float32, float),
    "complex": (lambda n: complex(0, n), lambda c: c.imag),
    "fraction": (lambda n: fractions.Fraction(1, n), float),
    "decimal": (lambda n: decimal.Decimal((0, (0,), -n)), lambda c: len(str(c))),
    "closure": (lambda n: lambda: n, lambda c: c()),
    "default": (lambda n: lambda *, k=n: k, lambda c: c()),
    "method": (lambda n: Private(n).get, lambda c: c()),
    "builtin method": (lambda n: {0: n}.get, lambda c: c(0)),
    "itemgetter": (operator.itemgetter, lambda c: c((5, 6, 7, 8))),
    "dtype": (lambda n: (cl.int8, torch.int16, np.dtype("int32"))[n - 1], lambda c: c.itemsize),
    "annotation": (lambda n: cl.Tensor([n], cl.int8), lambda c: c.shape[0]),
    "deep": (nested, innermost),
    "cyclic": (cyclic, first),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_counts_by_all_that_it_holds(name, traces):
    make, read = ARGUMENTS[name]
    run = explicit(read)
    with warnings.catch_warnings(action="error"):
        for n in (1, 2, 3, 1, 2, 3):
            assert run(make(n)) == read(make(n))
    assert len(traces) == 3


@pytest.mark.parametrize("language", [explicit, eager, lazy])
def test_values_that_are_equal_but_different_share_no_code(language):
    def read(value):
        value = value[0] if isinstance(value, tuple) else value
        return len(type(value).__name__) * math.copysign(1, value)

    run, values = language(read, "host"), (1, 1.0, True, np.float64(1), 0.0, -0.0, math.nan, -math.nan)
    for value in (*values, *zip(values)):
        assert [run(value) for _ in range(3)] == [read(value)] * 3


def test_the_sign_of_a_nan_reaches_the_code():
    run = explicit(lambda value: value, "host")
    assert [math.copysign(1, run(value)) for value in (math.nan, -math.nan)] == [1, -1]


@pytest.mark.parametrize("language", [explicit, eager, lazy])
def test_an_object_is_told_from_one_that_is_equal(language):
    special = Plain(1)
    run = language(lambda config: 5 if config is special else 6)
    assert [run(each) for each in (special, Plain(1), special, Plain(1))] == [5, 6, 5, 6]


def test_a_large_array_is_neither_kept_alive_nor_taken_for_the_next():
    run = explicit(lambda arrays: arrays[0].mean())
    for n in range(8):
        large = np.full(5000, n)
        assert run((large,)) == n
        alive = weakref.ref(large)
        del large
        gc.collect(0)
        assert alive() is None


def set_scale():
    globals()["SCALE"] += 1


def bump(holder, name="scale"):
    return lambda: setattr(holder, name, getattr(holder, name) + 1)


def bump_table():
    TABLE["scale"] += 1


def global_behind_methods(_):
    class Made:
        def __init__(self):
            self.scale = self.outer()

        def outer(self):
            return self + 0

        def __add__(self, other):
            return SCALE

    return lambda _: Made().scale, set_scale


def class_attribute(_):
    class Settings:
        scale = 1

        @classmethod
        def get(cls):
            return cls.scale

    return lambda _: Settings.get(), bump(Settings)


def attribute_that_is_added(_):
    child = type("Child", (type("Parent", (), {"scale": 1}),), {})
    instance = child()
    return lambda _: instance.scale, bump(child)


def metaclass_property(_):
    settings = type("Meta", (type,), {"scale": property(lambda _: SCALE)})("Settings", (), {})
    return lambda _: settings.scale, set_scale


def cached_property(_):
    instance = type("Settings", (), {"scale": functools.cached_property(lambda _: SCALE)})()
    return lambda _: instance.scale, lambda: (set_scale(), vars(instance).clear())


def property_in_a_pattern(_):
    instance = type("Settings", (), {"hidden": property(lambda _: SCALE)})()

    def read(_):
        match instance:
            case object(hidden=scale):
                return scale

    return read, set_scale


def setter(_):
    written = {}
    instance = type("Settings", (), {"hidden": property(None, lambda _, by: written.update(scale=by * SCALE))})()

    def read(_):
        instance.hidden = 1
        return written["scale"]

    return read, set_scale


def property_subclass(_):
    instance = type("Settings", (), {"scale": type("Field", (property,), {})(lambda _: SCALE)})()
    return lambda _: instance.scale, set_scale


def field_that_is_printed(_):
    instance = Base([type("Stars", (), {"__repr__": lambda _: "*" * SCALE})()])
    return lambda _: repr(instance).count("*"), set_scale


def level_of_a_logger(_):
    logger = logging.Logger("own", 1)
    return lambda _: logger.getEffectiveLevel(), lambda: logger.setLevel(2)


def switch_of_torch_s(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    return lambda _: 1 + torch.backends.cudnn.benchmark, lambda: setattr(torch.backends.cudnn, "benchmark", True)


def descriptor(_):
    instance = type("Settings", (), {"scale": type("Field", (), {"__get__": lambda *_: SCALE})()})()
    return lambda _: instance.scale, set_scale


def computed_attribute_name(_):
    instance, name = type("Settings", (), {"hidden": lambda _: SCALE})(), "hid"
    return lambda _: getattr(instance, name + "den")(), set_scale


def redefined_method(_):
    kind = type("Settings", (), {"get": lambda _: 1})
    instance = kind()
    return lambda _: instance.get(), lambda: setattr(kind, "get", lambda _: 2)


def replaced_code(_):
    def helper():
        return 1

    codes = iter([(lambda: 2).__code__, (lambda: 3).__code__])
    return lambda _: helper(), lambda: setattr(helper, "__code__", next(codes))


def mutable_default(_):
    def helper(*, table=TABLE):
        return table["scale"]

    return lambda _: helper(), bump_table


def function_attribute(_):
    def helper():
        return helper.scale

    helper.scale = 1
    return lambda _: helper(), bump(helper)


def helper_in_a_container(_):
    helpers = {"a": [lambda: SCALE]}
    return lambda _: helpers["a"][0](), set_scale


def wrapped_helper(_):
    @contextlib.contextmanager
    def scaled():
        yield SCALE

    def read(_):
        with scaled() as scale:
            return scale

    return read, set_scale


def dispatched_helper(_):
    helper = functools.singledispatch(lambda x: SCALE)
    return lambda _: helper(0), set_scale


def cleared_memo(_):
    helper = functools.cache(lambda: [SCALE][0])
    return lambda _: helper(), lambda: (set_scale(), helper.cache_clear())


def refilled_memo(_):
    helper = functools.cache(lambda: SCALE)
    helper()
    return lambda _: helper(), lambda: (set_scale(), helper.cache_clear(), helper())


def result_of_a_memo(_):
    settings = functools.cache(lambda: Plain(1))
    return lambda _: settings().scale, lambda: bump(settings())()


def result_of_a_bounded_memo(_):
    settings = functools.lru_cache(4)(lambda name: {"scale": 1})
    return lambda _: settings("a")["scale"], lambda: settings("a").update(scale=2)


def evicted_from_a_memo(_):
    helper = functools.lru_cache(1)(lambda name: SCALE)
    helper("a")
    return lambda _: helper("a"), lambda: (set_scale(), helper("b"), helper("a"))


def changed_result_evicted_from_a_memo(_):
    settings = functools.lru_cache(1)(lambda name: {"scale": 2})
    settings("a")["scale"] = 1
    return lambda _: settings("a")["scale"], lambda: settings("b")


def attribute_of_a_memo(_):
    helper = functools.cache(lambda: 0)
    helper.scale = 1
    return lambda _: helper.scale, bump(helper)


def layout_of_a_large_tensor(_):
    weight = torch.ones(5000)
    return lambda _: 1 + weight.requires_grad, weight.requires_grad_


def getter(_):
    return lambda _: 2 - torch.is_grad_enabled(), lambda: torch.set_grad_enabled(not torch.is_grad_enabled())


def default_type(_):
    types = [torch.float32, torch.float64]
    return lambda _: torch.zeros(1).element_size() // 4, lambda: torch.set_default_dtype(types.pop())


def name_of_a_path(_):
    settings = argparse.Namespace(folder=pathlib.Path("1"))
    return lambda _: int(str(vars(settings)["folder"])), lambda: vars(settings).update(folder=pathlib.Path("2"))


def attribute_of_a_path(_):
    folder = type("Folder", (pathlib.PurePosixPath,), {})("a")
    folder.scale = 1
    return lambda _: [folder][0].scale, bump(folder)


def torch_size(_):
    shapes = [torch.Size([1])]
    return lambda _: shapes[0].numel(), lambda: shapes.insert(0, torch.Size([2]))


def layer_beside_a_dropout(_):
    model = torch.nn.Sequential(torch.nn.LayerNorm(2, eps=1), torch.nn.Dropout())
    return lambda _: model[0].eps, lambda: setattr(model[0], "eps", 2)


def enum_member(_):
    kind = enum.Enum("Kind", "A B")
    kind.A.scale = 1
    return lambda _: kind.A.scale, bump(kind.A)


def torch_module(_):
    class Layer(torch.nn.Module):
        def forward(self):
            return SCALE

    layer = Layer()
    return lambda _: layer(), set_scale


def imported_inside(monkeypatch):
    monkeypatch.setitem(sys.modules, "own_settings", module := types.ModuleType("own_settings"))
    module.scale = 1

    def read(_):
        from own_settings import scale

        return scale

    return read, bump(module)


def shadowed_builtin(monkeypatch):
    return lambda _: abs(1), lambda: monkeypatch.setitem(globals(), "abs", lambda _: 2)


def environment(monkeypatch):
    scales = itertools.count(2)
    return lambda _: int(os.getenv("OWN_SCALE", "1")), lambda: monkeypatch.setenv("OWN_SCALE", str(next(scales)))


def command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script"])
    return lambda _: len(sys.argv), lambda: sys.argv.append("more")


def without_source(_):
    exec("def read(_): return TABLE['scale']", scope := {"TABLE": TABLE, "__name__": "made"})
    return scope["read"], bump_table


CHANGES = [
    *(global_behind_methods, class_attribute, attribute_that_is_added, metaclass_property, descriptor),
    *(computed_attribute_name, redefined_method, replaced_code, mutable_default, function_attribute),
    *(helper_in_a_container, wrapped_helper, dispatched_helper, cleared_memo, enum_member, torch_module),
    *(cached_property, property_in_a_pattern, setter, property_subclass, field_that_is_printed),
    *(level_of_a_logger, switch_of_torch_s, refilled_memo, result_of_a_memo, result_of_a_bounded_memo),
    *(layout_of_a_large_tensor, getter, default_type, name_of_a_path, torch_size, layer_beside_a_dropout),
    *(attribute_of_a_path, attribute_of_a_memo, evicted_from_a_memo, changed_result_evicted_from_a_memo),
    *(imported_inside, shadowed_builtin, environment, command_line, without_source),
]


@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.parametrize("language", [explicit, lazy])
def test_a_change_is_noticed_wherever_it_lies(language, case, monkeypatch, traces):
    read, change = case(monkeypatch)
    run = language(read)
    with warnings.catch_warnings(action="error"):
        for wanted in (1, 2):
            assert [run(), run()] == [wanted, wanted]
            before = len(traces)
            assert run() == wanted == read(None) and len(traces) == before
            change()


@pytest.mark.parametrize("language", [explicit, eager])
def test_a_kernel_s_own_defaults_are_reassigned(language):
    kernel, out = language(lambda value: value, "host").args[0], torch.zeros(1, dtype=torch.float64)
    for default in (1, 2, 1):
        kernel.__wrapped__.__defaults__ = (default,)
        for _ in range(4):
            kernel(out.fill_(-99))
            assert out.item() == default


@pytest.mark.parametrize("language", [explicit, eager, lazy])
def test_an_argument_s_methods_and_a_macro_read_globals(language):
    class Settings:
        def get(self):
            return SCALE

    run = language(T.macro(lambda settings: settings.get() + TABLE["scale"]), "host")
    for change in (set_scale, bump_table, list):
        assert [run(Settings()) for _ in range(4)] == [SCALE + TABLE["scale"]] * 4
        change()


def test_a_global_that_only_an_annotation_names_counts():
    @T.jit(target="interpreter", mapping="serial")
    def ones(out):
        out: T.Tensor((SIZE,), "float64")
        with T.Kernel(1):
            for i in T.serial(out.shape[0]):
                out[i] = 1

    ones(np.zeros(2))
    globals()["SIZE"] = 3
    with pytest.raises(cl.ArgumentError, match="shape"):
        ones(np.zeros(2))


def test_a_grid_function_and_block_factors_count():
    @cl.kernel(grid=lambda out: (1, TABLE["scale"]), target="interpreter", check=False)
    def count(out):
        @cl.compute
        def write():
            out[cl.core()[1]] = 1

    for cores in (1, 2):
        count(out := np.zeros(3))
        assert out.sum() == cores
        bump_table()
    factors, seen = [(1, 1)], []

    @ttl_api.pykernel_gen(grid=(1, 1), block_factors=factors)
    def early(out, block_factors=None):
        @ttl_api.datamovement()
        def move():
            pass

        seen.append(block_factors[0])
        return ttl_api.Program(move)(out)

    for factors[0] in ((1, 1), (2, 1)):
        early.lower(torch.zeros(64, 32))
    assert seen == [(1, 1), (2, 1)]


def test_an_autotuned_kernel_follows_its_globals_and_its_configs():
    @cl.autotune(configs=lambda out, argument: [{"scale": SCALE}], cache=False, warmup=0, rep=0)
    @cl.kernel(grid=(1, 1), target="interpreter")
    def kernel(out, argument, scale=0):
        @cl.compute
        def write():
            out[0] = 10 * scale + TABLE["scale"]

    for change in (set_scale, bump_table, list):
        assert written(kernel) == 10 * SCALE + TABLE["scale"]
        change()


def drawn(_):
    return random.random()


def unknowns(path):
    counter, local, variable = itertools.count(), threading.local(), contextvars.ContextVar("scale")
    generator, dropout, weight = np.random.default_rng(0), torch.nn.Dropout(), torch.ones(())
    rows = functools.cache(lambda n: [n])

    def prepare(n):
        weight.grad = torch.tensor(float(n))
        for row in map(rows, range(300)):
            row[0] = n
        random.seed(n), np.random.seed(n), torch.manual_seed(n), path.write_text(str(n)), variable.set(n)
        generator.bit_generator.state = np.random.default_rng(n).bit_generator.state
        globals()["SCALE"] = local.scale = n

    return prepare, {
        "random.random": drawn,
        "np.random.rand": lambda _: np.random.rand(),
        "torch.rand": lambda _: torch.rand(1).item(),
        "torch.nn.Linear": lambda _: torch.nn.Linear(1, 1).bias.item(),
        "torch.nn.init.orthogonal_": lambda _: torch.nn.init.orthogonal_(torch.empty(2, 2))[0, 0].item(),
        "dropout": lambda _: dropout(torch.ones(99)).sum().item(),
        "rows": lambda _: rows(299)[0],
        "weight": lambda _: weight.grad.item(),
        "generator": lambda _: generator.random(),
        "path": lambda _: int(path.read_text()),
        "np.loadtxt": lambda _, name=str(path): float(np.loadtxt(name)),
        "open": lambda _, name=str(path): len(open(name).close() or "") + 1,
        "local": lambda _: local.scale,
        "variable": lambda _: variable.get(),
        "globals": lambda _: globals()["SCALE"],
        "eval": lambda _: eval("SCALE"),
        "counter": lambda _: int(repr(counter)[6:-1]),
    }


@pytest.mark.parametrize("name", unknowns(None)[1])
def test_what_cannot_be_guarded_is_traced_on_every_call_and_said_once(name, tmp_path, traces):
    prepare, reads = unknowns(tmp_path / "scale")
    run, read = explicit(reads[name]), reads[name]
    with pytest.warns(cl.KernelWarning, match=f"`kernel` is traced on every call.*`{name}` is not known") as caught:
        for n in range(4):
            prepare(n)
            wanted = read(None)
            prepare(n)
            assert run() == wanted
    assert len(traces) == 4 and len(caught) == 1
    assert caught[0].filename == __file__ and caught[0].lineno == [line for *_, line in read.__code__.co_lines()][-1]


@pytest.mark.parametrize("language", [explicit, eager, lazy])
def test_the_same_ir_is_not_compiled_again(language, monkeypatch, traces):
    compiles, run = counted(monkeypatch, Compiled), language(lambda _: 7 + int(time.time() < 0), "host")
    with pytest.warns(cl.KernelWarning, match="`time.time`"):
        assert [run() for _ in range(4)] == [7] * 4
    assert (len(traces), len(compiles)) == (4, 1)


def test_a_trace_that_changes_what_it_reads_runs_every_time():
    queue = list(range(6))
    run = explicit(lambda _: queue.pop())
    with pytest.warns(cl.KernelWarning, match="`queue` is changed by the trace") as caught:
        assert [run() for _ in range(6)] == [5, 4, 3, 2, 1, 0]
    assert len(caught) == 1


def test_what_a_trace_only_writes_or_never_names_costs_nothing(traces):
    log, count, totals, settings = [], 0, {"calls": 0}, Concrete(3)

    def read(_):
        nonlocal count
        count += 1
        totals["calls"] += 1
        log.append(1)
        LOG.debug("tracing %s on %d CPUs", os.path.basename(__file__), os.cpu_count())
        assert settings.scale > sys.float_info.epsilon
        print("tracing", file=sys.stderr)
        return settings.get() * math.prod(np.arange(1, 3).tolist()) + torch.finfo(torch.float16).bits

    run = explicit(read)
    with warnings.catch_warnings(action="error"):
        assert [run() for _ in range(4)] == [22] * 4
    assert len(traces) == count == 1


def test_a_trace_that_changes_what_a_memo_remembers_runs_every_time():
    queue = functools.cache(lambda: [3, 2, 1])
    queue()
    run = explicit(lambda _: queue().pop())
    assert [run(), run(), run()] == [1, 2, 3]


def test_of_an_object_whose_fields_are_read_no_others_count(traces):
    layer = torch.nn.Linear(2, 2)
    layer.config, layer.steps = Plain(1), 0
    run = explicit(lambda _: layer.config.scale)
    for layer.config in (Plain(1), Frozen(1), Plain(2)):
        layer.steps += 1
        assert run() == layer.config.scale
    assert len(traces) == 2


@pytest.mark.parametrize("changing", ["global", "argument"])
def test_a_value_that_changes_on_every_call_is_said_once_and_takes_bounded_memory(changing, monkeypatch):
    monkeypatch.setattr("corelane.runtime.dispatch.variants.MOST_COMPILED", 8)
    alive, original = weakref.WeakSet(), Compiled.__init__
    monkeypatch.setattr(Compiled, "__init__", lambda self, *args: alive.add(self) or original(self, *args))
    run = explicit(lambda argument: SCALE + argument)
    with pytest.warns(cl.KernelWarning, match="`SCALE` keeps changing|`argument` is new each time") as caught:
        for n in range(70):
            argument, globals()["SCALE"] = (0, n) if changing == "global" else (n, 0)
            assert run(argument) == n
    gc.collect()
    assert len(caught) == 1 and len(alive) <= 8 + 1  # the shortcut may hold another


def test_a_global_that_changes_back_finds_its_trace(traces):
    run = explicit(lambda _: SCALE)
    for globals()["SCALE"] in (1, 2) * 20:
        assert run() == SCALE
    assert len(traces) == 2
