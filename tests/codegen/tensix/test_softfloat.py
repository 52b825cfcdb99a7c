"""The RISC-V processors' scalar arithmetic, compiled for this CPU so that many values can be tried."""

import ctypes

import numpy as np
import pytest

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.tensix import softfloat
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import as_dtype

COUNT = 20_000


def mapped(module, emit, inputs, dtype):
    """Call `emit(function, values)` for each element."""
    out = np.zeros(len(inputs[0]), dtype)
    f = module.function("each", ["ptr"] * (len(inputs) + 1))
    with f.loop(0, len(out)) as n:
        types = [llvm.memory_type(as_dtype(x.dtype)) for x in (*inputs, out)]
        places = [f.offset(pointer, n, type) for pointer, type in zip(f.args, types, strict=True)]
        result = emit(f, [f.load(type, place) for type, place in zip(types[:-1], places, strict=False)])
        f.store(f.convert("zext", result, types[-1]), places[-1])
    f.emit("ret void")
    machine = llvm.target_machine(llvm.binding().get_process_triple(), "", "", opt=1, jit=True)
    with llvm.binding().create_mcjit_compiler(llvm.optimised(str(module), machine, level=1), machine) as engine:
        each = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(f.args))(engine.get_function_address("each"))
        each(*(x.ctypes.data for x in (*inputs, out)))
    return out


def evaluated(build, *inputs):
    formula = [ir.Var(f"x{n}", as_dtype(x.dtype)) for n, x in enumerate(inputs)]
    body = build(*formula)

    def emit(f, values):
        return softfloat.SoftFloat(f).expand((formula, body), values)

    return mapped(llvm.Module(), emit, inputs, body.dtype.numpy)


def flushed(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


def floats(seed, kind):
    rng, size = np.random.default_rng(seed), np.dtype(kind).itemsize
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, np.finfo(kind).max, 2**31, -(2**31), 2**63], kind)
    kinds = [
        rng.integers(0, 1 << 8 * size, COUNT, f"u{size}").view(kind),
        rng.standard_normal(COUNT, kind),
        rng.choice(special, COUNT),
    ]
    with np.errstate(invalid="ignore"):
        return flushed(np.choose(rng.integers(0, 3, COUNT), kinds))


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        *(("add", np.add), ("sub", np.subtract), ("mul", np.multiply), ("div", np.divide)),
        *(("lt", np.less), ("le", np.less_equal), ("ne", np.not_equal), ("min", np.minimum), ("fmax", np.fmax)),
    ],
)
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_operations_are_correctly_rounded(name, reference, kind):
    x, y = floats(0, kind), floats(1, kind)
    x, y = (np.where(np.isnan(v), kind("nan"), v) for v in (x, y))  # NumPy's fmax minds signalling ones
    with np.errstate(all="ignore"):
        want = reference(x, y)
    got = evaluated(lambda a, b: ex.op(name, a, b), x, y)
    np.testing.assert_array_equal(got, want if want.dtype == bool else flushed(want))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_casts(dtype, kind):
    x, limits, rng = floats(2, kind), np.iinfo(dtype), np.random.default_rng(0)
    want = [ex.const(float(value), as_dtype(dtype)).value for value in x]
    np.testing.assert_array_equal(evaluated(lambda a: ex.cast(a, as_dtype(dtype)), x), np.array(want, dtype))
    whole = rng.integers(limits.min, limits.max, COUNT, dtype) >> rng.integers(0, limits.bits, COUNT).astype(dtype)
    np.testing.assert_array_equal(evaluated(lambda a: ex.cast(a, as_dtype(kind)), whole), whole.astype(kind))


@pytest.mark.parametrize(("source", "target"), [(np.float32, np.float64), (np.float64, np.float32)])
def test_casts_between_floats(source, target):
    x = floats(3, source)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(evaluated(lambda a: ex.cast(a, as_dtype(target)), x), flushed(x.astype(target)))


@pytest.mark.parametrize(
    ("name", "reference", "tolerance"),
    [("sqrt", np.sqrt, 0), ("floor", np.floor, 0), ("mod", np.mod, 0), ("exp", np.exp, 1e-14), ("sin", np.sin, 1e-14)],
)
@pytest.mark.slow
def test_functions_of_float64(name, reference, tolerance):
    inputs = [floats(seed, np.float64)[:3000] for seed in range(reference.nin)]
    inputs = [np.where(abs(x) < 1e-280, 0, x) for x in inputs]  # or a remainder may be subnormal
    with np.errstate(all="ignore"):
        want = flushed(reference(*inputs))
    np.testing.assert_allclose(evaluated(lambda *args: ex.op(name, *args), *inputs), want, rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", softfloat.DIVISIONS)
def test_long_division(name):
    signed, gives_rest = softfloat.DIVISIONS[name]
    rng, module = np.random.default_rng(0), llvm.Module()
    a, b = rng.integers(0, 1 << 64, (2, 2000), np.uint64).view("i8" if signed else "u8") >> rng.integers(
        0, 64, (2, 2000)
    ).astype("i8" if signed else "u8")
    b[b == 0] = 7
    softfloat.define_division(module, name)
    got = mapped(module, lambda f, values: f.call("i64", name, *values), (a, b), a.dtype)
    rest = np.fmod(a, b)
    np.testing.assert_array_equal(got, rest if gives_rest else (a - rest) // b)
