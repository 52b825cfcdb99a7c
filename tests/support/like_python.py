"""Running one function of two integer tensors as plain Python, and as a program of each language."""

import numpy as np

import corelane as cl
import corelane.tile as T

INPUT = np.array([5, 3, -2, 0, 7, 1, 4, -6])


def _tensors():
    return INPUT.copy(), np.arange(100, 108)  # an element that is not written shows


def in_python(function):
    x, o = _tensors()
    function(x, o)
    return o.tolist()


def explicitly(function, target="interpreter"):
    @cl.kernel(grid=(1, 1), target=target)
    def kernel(x, o):
        @cl.compute
        def compute():
            function(x, o)

    x, o = _tensors()
    kernel(x, o)
    return o.tolist()


def in_tiles(function, target="interpreter"):
    @T.jit(target=target)
    def kernel(x: T.Tensor((8,), T.int64), o: T.Tensor((8,), T.int64)):
        with T.Kernel(1):
            function(x, o)

    x, o = _tensors()
    kernel(x, o)
    return o.tolist()
