"""Sunmmio's access to the data and the scales of MX buffers, against ml_dtypes' types."""

import ml_dtypes
import numpy as np
import pytest

import corelane as cl
from corelane.compat import tilelang
from corelane.compat.tilelang import language as T
from corelane.compat.tilelang.layout import get_mx_scale_shape, make_mx_row_major_layout, make_mxzz_layout

SHAPE = ROWS, COLUMNS = 64, 96
ELEMENTS = {"mxfp8": ("float8_e4m3fn", 448), "mxfp4": ("float4_e2m1fn", 6)}
SLOW = pytest.mark.slow


def blocked(scales):
    return scales.reshape(ROWS // 32, 32, -1).transpose(0, 2, 1).reshape(-1, 32)


@pytest.mark.parametrize(
    ("kind", "by_rows", "viewed", "target"),
    [
        ("mxfp8", False, False, "interpreter"),
        ("mxfp4", True, True, "interpreter"),
        pytest.param("mxfp8", True, True, "host", marks=SLOW),
        pytest.param("mxfp4", False, False, "host", marks=SLOW),
    ],
)
def test_fields_go_to_a_tensor_and_come_back_bit_for_bit(kind, by_rows, viewed, target):
    (element, largest), layout = ELEMENTS[kind], (make_mx_row_major_layout if by_rows else make_mxzz_layout)(SHAPE)
    scale_shape = get_mx_scale_shape(layout, kind)

    def buffers():
        mx = T.alloc_shared(SHAPE, kind)
        T.annotate_layout({mx: layout})
        if viewed:
            return mx, *T.mx_view(mx)
        return mx, T.alloc_shared(SHAPE, element), T.alloc_shared(scale_shape, T.float8_e8m0fnu)

    @T.prim_func
    def program(
        x: T.Tensor(SHAPE),
        s: T.Tensor(scale_shape),
        packed: T.Tensor(SHAPE, kind),
        y: T.Tensor(SHAPE),
        t: T.Tensor(scale_shape),
    ):
        with T.Kernel(1):
            (mx, data, scale), other = buffers(), T.alloc_shared(SHAPE, kind)
            for i, j in T.Parallel(*SHAPE):
                data[i, j] = T.Cast(element, x[i, j])
            for i, j in T.Parallel(*scale_shape):
                scale[i, j] = T.Cast(T.float8_e8m0fnu, s[i, j])
            if not viewed:
                T.mx_pack(data, scale, mx)
            T.copy(mx, other)
            T.copy(other, packed)
        with T.Kernel(1):
            mx, data, scale = buffers()
            T.copy(packed, mx)
            if not viewed:
                T.mx_unpack(mx, data, scale)
            T.copy(data, y)
            T.copy(scale, t)

    rng, order = np.random.default_rng(0), (lambda scales: scales) if by_rows else blocked
    x = (rng.uniform(-1, 1, SHAPE) * largest / rng.choice([1, 1.8, 4], (ROWS, 1))).astype(np.float32)
    s = rng.uniform(0.01, 50, (ROWS, COLUMNS // 32)).astype(np.float32)
    s[0, :2] = 4, 2.0**-100
    data, exponents = x.astype(getattr(ml_dtypes, element)).astype(np.float32), np.ceil(np.log2(s))
    packed, y, t = cl.Packed(np.full(SHAPE, np.nan), kind), np.full_like(x, np.nan), np.full_like(order(s), np.nan)
    tilelang.compile(program, target=target)(x, np.ascontiguousarray(order(s)), packed, y, t)
    assert np.array_equal(packed.scales, exponents + 127)
    assert np.array_equal(packed.unpack(), data * np.exp2(exponents).repeat(32, 1))
    assert np.array_equal(y, data) and np.array_equal(t, order(np.exp2(exponents)))


@SLOW
def test_a_product_on_the_mesh_takes_operands_that_were_made_through_views():
    whole = T.MeshTensor((32, 32), T.placement.replicated(), T.float32)

    @T.prim_func
    def product(x: whole, y: whole):
        with T.Kernel():
            mx, plain, total = (T.alloc_shared((32, 32), kind) for kind in (T.mxfp8, T.float32, T.float32))
            a, b = (T.alloc_shared((32, 32), T.mxfp8, scope) for scope in ("shared.asram", "shared.wsram"))
            data, scale = T.mx_view(mx)
            T.copy(x, plain)
            T.copy(plain, data)
            T.fill(scale, 0.25)
            T.copy(mx, a)
            T.copy(mx, b)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(total, y)

    x = np.random.default_rng(0).choice(
        np.float32([240, -3, 1, 0, 20]), (32, 32)
    )  # 240 would not survive rounding again
    assert np.array_equal(tilelang.compile(product, out_idx=1, target="sunmmio")(x), x @ x / 16)


def test_fields_of_the_wrong_shape_are_refused():
    with pytest.raises(cl.CompileError, match=r"test_mx.py:\d+: the scales of `mx` .*\(6, 32\)"):

        @T.prim_func
        def program():
            with T.Kernel(1):
                mx = T.alloc_shared(SHAPE, T.mxfp8)
                T.mx_unpack(mx, T.alloc_shared(SHAPE, "float8_e4m3fn"), T.alloc_shared((64, 3), T.float8_e8m0fnu))
