"""With lazy annotations, which Python 3.14 always has, a variable that only an annotation names gets no cell."""

from __future__ import annotations

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T

rows = 3  # the factory's own must win


def doubling(rows, kind):
    def make():
        @T.jit(target="interpreter")
        def double(a):
            a: T.Tensor((rows, 4), kind)
            out = T.empty(a.shape, a.dtype)
            with T.Kernel(1):
                for i, j in T.Parallel(*a.shape):
                    out[i, j] = a[i, j] * 2
            return out

        return double

    return make()


def test_an_annotation_in_the_body_sees_the_functions_around_it():
    kernels = {(8, "float32"): doubling(8, "float32"), (2, "int32"): doubling(2, "int32")}
    for (count, kind), kernel in kernels.items():
        a = np.arange(count * 4, dtype=kind).reshape(count, 4)
        np.testing.assert_array_equal(kernel.using(check=False)(a), a * 2)
        with pytest.raises(cl.ArgumentError):
            kernel(np.ones((rows, 4), kind))
