"""Arguments from the whole range of a float type, and each maths function's value there, from torch in float64."""

import math
from fractions import Fraction
from functools import partial

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from blockwise import poisoned

import corelane as cl
import corelane.tile as T
from corelane.codegen.tensix.chips import CHIPS

_TERMS = ((4, 1), (-2, 4), (-1, 5), (-1, 6))  # of Bailey, Borwein and Plouffe's series
_PI = Fraction(sum((a << 1200 - 4 * k) // (8 * k + b) for k in range(300) for a, b in _TERMS), 1 << 1200)
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1.5, -2.5]


def next_to_a_zero(exponent, digits):
    """The float of this exponent that is nearest a multiple of pi / 2, from a continued fraction."""
    unit = Fraction(2) ** (exponent - digits)
    return float((2 * unit / _PI).limit_denominator(2 ** (digits + 1) - 1).denominator * unit)


def arguments(dtype, count=2000):
    """Every value of a narrow type; else each binade, the edges of overflow and underflow, and the hardest angles."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    info, bits = ml_dtypes.finfo(dtype), f"u{dtype.itemsize}"
    if dtype.itemsize < 4:
        x = np.arange(256**dtype.itemsize).astype(bits).view(dtype)
    else:
        limits = [float(limit) for limit in (info.max, info.tiny, info.smallest_subnormal)]
        edges = [
            abs(f(limit)) + more for limit in limits for f in (math.log, math.log2, math.log10) for more in (0, 0.69)
        ]
        edges = np.outer([*edges, 1, 3, 20, 2**info.nmant], 1 + np.array([-1e-2, -1e-4, -info.eps, info.eps, 1e-4]))
        angles = [next_to_a_zero(e, info.nmant) for e in range(0, info.maxexp, max(info.maxexp * 4 // count, 1))]
        sizes = np.concatenate([limits, np.divide(limits[0], [1.5, 2, 3]), edges.ravel(), angles, [math.pi, math.tau]])
        moderate = rng.choice([-1, 1], count) * 2 ** rng.uniform(-12, 10, count)
        anything = rng.integers(0, 256**dtype.itemsize, count, bits).view(dtype)
        x = np.concatenate([np.concatenate([SPECIAL, sizes, -sizes, moderate]).astype(dtype), anything])
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(x), np.array(math.nan, dtype), x)


def pairs(dtype, count=2000):
    """Each special value with each, and then arguments at random. Some powers stay finite at any size of the base."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(1)
    info, x = ml_dtypes.finfo(dtype), arguments(dtype, count)
    special = np.array([*SPECIAL, info.max, -info.max, info.tiny, -info.tiny, 1 + info.eps], np.float64)
    a, b = (
        np.concatenate([grid.ravel(), rng.choice(x, count).astype(np.float64)])
        for grid in np.meshgrid(special, special)
    )
    bases = abs(a[-count // 2 :])
    with np.errstate(all="ignore"):
        powers = rng.uniform(-info.maxexp, info.maxexp, len(bases)) / np.log2(bases)
        return np.append(a, bases).astype(dtype), np.append(b, powers).astype(dtype)


def _gelu_tanh(x):
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _circular(name, x):
    """From an angle that is reduced in rational arithmetic, since libraries lose digits next to a zero."""
    quarters = round(2 * Fraction(x) / _PI) if math.isfinite(x) else 0
    angle = float(Fraction(x) - quarters * _PI / 2) if quarters else x
    sine, cosine = np.sin(angle), np.cos(angle)
    for _ in range(quarters % 4):
        sine, cosine = cosine, -sine
    return {"sin": sine, "cos": cosine, "tan": sine / cosine}[name]


def _numpy(function):
    return lambda *xs: torch.from_numpy(function(*(x.numpy() for x in xs)))


# Where torch's own formula cancels, or overflows early, the reference is the same function written otherwise.
_REFERENCES = {
    "gelu": lambda x: x * (0.5 * torch.erfc(-x * math.sqrt(0.5))),
    "gelu_tanh": _gelu_tanh,
    "exp10": lambda x: 10**x,
    "mod": _numpy(np.mod),
    "floordiv": _numpy(np.floor_divide),
    **{name: _numpy(getattr(np, name)) for name in ("sinh", "cosh", "log1p", "fmod")},
}
BINARY = ("pow", "atan2", "copysign", "fmin", "fmax", "maximum", "minimum", "div", "mod", "floordiv", "fmod")
UNARY = (
    *(name for name in cl.math.__all__ if name not in (*BINARY, "clamp")),
    "gelu_tanh",
    "exp10",
    "log10",
    "isfinite",
)
_OURS = {
    **{name: getattr(cl.math, name, None) or getattr(T, name, None) for name in (*UNARY, *BINARY)},
    **{"maximum": cl.maximum, "minimum": cl.minimum, "gelu_tanh": lambda x: cl.math.gelu(x, "tanh")},
    **{"div": lambda a, b: a / b},
    **{"mod": lambda a, b: a % b, "floordiv": lambda a, b: a // b},
}

_BOUNDS = dict.fromkeys(("sin", "cos", "tanh", "erf", "sigmoid", "hardsigmoid", "softsign"), 1)
_EITHER_ZERO = ("relu", "fmin", "fmax", "maximum", "minimum")


def reference(name, *inputs):
    function = _REFERENCES.get(name) or getattr(torch, name, None) or getattr(F, name)
    if name in ("sin", "cos", "tan") and inputs[0].dtype == np.float64:
        function = _numpy(np.vectorize(partial(_circular, name)))
    with np.errstate(all="ignore"):
        return function(*(torch.from_numpy(x.astype(np.float64)) for x in inputs)).double().numpy()


def computed(names, *inputs, **settings):
    """A row for each function, from one kernel. Those of the tile language alone take single elements, as here."""
    functions, (size,) = [_OURS[name] for name in names], inputs[0].shape
    out, step = (
        poisoned((len(names), size), inputs[0].dtype),
        min(size, 128 if size < 5000 and settings["target"] not in CHIPS else 1024),
    )

    @cl.kernel(grid=(1, 1), **settings)
    def sweep(x, y, out):
        left, right, results = (cl.CircularBuffer((step,), x.dtype) for _ in range(3))

        @cl.datamovement
        def read():
            for n in range(cl.cdiv(size, step)):
                with left.reserve() as a, right.reserve() as b:
                    cl.copy(x.block(n), a).wait()
                    cl.copy(y.block(n), b).wait()

        @cl.compute
        def compute():
            for _ in range(cl.cdiv(size, step)):
                with left.wait() as a, right.wait() as b:
                    for function in functions:
                        with results.reserve() as result:
                            for i in cl.parallel(step):
                                result[i] = function(*(a[i], b[i])[: len(inputs)])

        @cl.datamovement
        def write():
            for n in range(cl.cdiv(size, step)):
                for row in range(len(functions)):
                    with results.wait() as result:
                        cl.copy(result, out[row].block(n)).wait()

    sweep(inputs[0], inputs[-1], out)
    return out


def tolerance(name, dtype, target):
    """The relative and absolute error that the manual allows before the result is rounded to its type."""
    double = dtype == np.float64
    relative, absolute = 5e-14 if double else 1e-6, 0.0 if double else 3e-45
    if name == "gelu_tanh" or (name == "pow" and target in CHIPS) or (double and name == "pow"):
        relative = 5e-13 if double else 2e-5
    if target in CHIPS or (target == "cuda" and dtype.itemsize < 4):
        absolute = 2e-38
    if target == "cuda" and dtype.itemsize < 4:
        relative = 2e-4 if name == "erf" else 2e-5
    if name in ("sigmoid", "silu", "gelu_tanh"):
        absolute = 5e-306 if double else 2e-36
    return relative, (2e-15 if double else 1e-8) if name == "gelu" else absolute + 1e-323 * double


def _rounded(x, dtype):
    most = 448 if dtype == ml_dtypes.float8_e4m3fn else math.inf
    return x.clip(-most, most).astype(dtype).astype(np.float64)


@np.errstate(all="ignore")
def faults(names, *inputs, target, library=True):
    """For each function that errs, its first few arguments, results and references."""
    dtype, found = inputs[0].dtype, {}
    if target in CHIPS:  # where a subnormal counts as zero
        inputs = [np.where(abs(x.astype(np.float32)) < 2.0**-126, np.zeros_like(x), x) for x in inputs]
    for name, row in zip(names, computed(names, *inputs, target=target), strict=True):
        got, want = row.astype(np.float64), reference(name, *inputs)
        relative, absolute = tolerance(name, dtype, target)
        slack = np.where(np.isfinite(want), abs(want) * relative + absolute, 0)
        if library and target != "cuda" and dtype == np.float64 and name in ("sin", "cos", "tan"):
            slack += (1 + want**2) * 1e-27 * (abs(inputs[0]) > 1e8)  # the C library's error in reducing an angle
        right = (_rounded(want - slack, dtype) <= got) & (got <= _rounded(want + slack, dtype))
        right &= abs(got) <= _BOUNDS.get(name, math.inf)
        if target not in CHIPS and name not in _EITHER_ZERO:
            right &= (want != 0) | (np.signbit(got) == np.signbit(want))
        lost = np.isinf(got) if target in CHIPS and dtype.name == "bfloat16" else False
        if len(wrong := np.flatnonzero(~np.where(np.isnan(want), np.isnan(got) | lost, right))):
            found[name] = [(*(float(x[n]) for x in inputs), float(got[n]), float(want[n])) for n in wrong[:4]]
    return found
