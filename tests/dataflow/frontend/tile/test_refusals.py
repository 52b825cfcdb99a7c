"""What a tile program may not say, and that the error points at the line that says it."""

import runpy
import textwrap

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T

PROGRAM = """
import corelane.tile as T

n, unbound = T.dynamic("n, unbound")

@T.prim_func
def kernel(a: T.Tensor((n, 16)), b: T.Tensor((16, 16)), ints: T.Tensor((16,), "int32")):
    with T.Kernel(2) as bx:
        tile, other = T.alloc_shared((16, 16), "float32"), T.alloc_shared((16, 8), "float32")
        row = T.alloc_fragment(16, "float32")
{}
"""
TWO_COPIES = "\n    T.copy(b, tile)\n    T.copy(tile, a[k, 0])"
CASES = {
    "x = T.get_thread_binding()  #!": "thread-level operation",
    "T.warp_reduce_sum(row[0])  #!": "thread-level operation",
    "T.tma_copy(b, tile)  #!": "vendor's intrinsic",
    "T.call_extern('f', 1)  #!": "vendor's intrinsic",
    "T.alloc_shared(4, T.float4_e2m1fn)  #!": "packed",
    "T.alloc_shared(4, 'int3')  #!": "unsupported dtype int3",
    "T.frobnicate()  #!": "has no `T.frobnicate`",
    "T.alloc_shared((n, 4), 'float32')  #!": "size must be known when the kernel is compiled",
    "T.copy(tile, other)  #!": r"cannot copy \(16, 16\)",
    "T.copy(b[:, :], row)  #!": "cannot copy",
    "T.copy(b[0:16, 0:16], other)  #!": "cannot copy",
    "T.copy(ints[0], tile)  #!": "more dimensions than `ints`",
    "T.copy(b, tile[1, 0])  #!": r"\[1:17\] is outside axis 0",
    "T.copy(b[::-1, :], tile)  #!": "step must be positive",
    "T.copy(3, tile)  #!": "must be a buffer",
    "row[16] = 0  #!": "index 16 is outside",
    "tile[0] = 0  #!": "takes 2 integer indices",
    "row[0.5] = 0  #!": "expected an integer",
    "T.gemm(other, tile, tile)  #!": r"cannot multiply \(16, 8\) by \(16, 16\)",
    "T.gemm(row, tile, tile)  #!": "A must be a matrix",
    "T.reduce_sum(other, row, dim=0)  #!": r"gives \(8\)",
    "T.reduce_sum(tile, row, dim=2)  #!": "no axis 2",
    "T.reduce_bitor(tile, row)  #!": "cannot combine float32",
    "T.reshape(tile, (16, 15))  #!": "does not match the 1024 bytes",
    "T.atomic_add(b[0, 0], 1, memory_order='acquire')  #!": "atomics are relaxed",
    "ints[0] = ints[1] / 2  #!": "ambiguous",
    "row[0] = row[1] % 2  #!": "take integers",
    "s = 0.0\nfor i in T.serial(4):\n    s = s + row[i]\nrow[0] = s  #!": "T.alloc_var",
    "s = 0.0\nfor i in T.serial(4):\n    s += row[i]\nrow[0] = s  #!": "T.alloc_var",
    "for i in T.Parallel(4):\n    T.loop_break()  #!": "parallel loop cannot be cut short",
    "i = 0\nwhile i < 4:  #!\n    i += 1": "never sees what the loop assigns",
    "for i in T.serial(2):\n    row[i] = b[i - 1, len('ab'[i])]  #!": "index -1 could mean",
    "def f():\n    for i, j in T.grid(2, 2):\n        if b[i, j] > 0:\n            return 1  #!\nf()": "several axes",
    "def f():\n    for j in range(2):\n        if bx > j:\n            return\n    T.loop_break()\n"
    "for i in range(2):\n    f()  #!": "cannot both `return` early",
    "if b[0]:  #!\n    pass": "neither true nor false",
    "row[0] = b[0] == 0  #!": "cannot compare",
    "if bx > 0:\n    return  #!": "cannot `return` early",
    "T.loop_break()  #!": "needs a serial loop",
    "with T.Kernel(2):  #!\n    pass": "cannot be inside another",
    "for k in T.Pipelined(4, order=[0], stage=[0]):  #!" + TWO_COPIES: "1 entries, for 2 statements",
    "for k in T.Pipelined(4, order=[0, 1], stage=[0]):  #!" + TWO_COPIES: "`stage` has 1",
    "for k in T.Pipelined(4, order=[0, 0], stage=[0, 1]):  #!" + TWO_COPIES: "one position",
    "for k in T.Pipelined(4, order=[0, 1], stage=[1, 0]):" + TWO_COPIES + "  #!": "scheduled before line 12",
}


def trace(tmp_path, body):
    path = tmp_path / "program.py"
    path.write_text(PROGRAM.format(textwrap.indent(body, " " * 8)))
    runpy.run_path(str(path))


@pytest.mark.filterwarnings("ignore:`s` is a plain name")
@pytest.mark.parametrize("body", CASES, ids=lambda body: body.replace("\n", " ")[:50])
def test_the_error_names_the_cause_and_the_line(tmp_path, body):
    with pytest.raises(cl.Error, match=CASES[body]) as caught:
        trace(tmp_path, body)
    assert caught.value.span.line == 11 + body[: body.index("#!")].count("\n")


def test_a_size_that_no_argument_gives_is_refused(tmp_path):
    with pytest.raises(cl.CompileError, match="`unbound` is in no parameter's shape"):
        trace(tmp_path, "b[0, 0] = unbound")


def test_a_parameter_that_was_never_declared_is_called_so():

    @T.jit
    def copied(x):
        with T.Kernel(1):
            T.copy(x, T.alloc_shared(4, "float32"))

    with pytest.raises(cl.CompileError, match=r"not a parameter with no `T.Tensor\(shape, dtype\)` yet"):
        copied(np.ones(4, "f4"))
