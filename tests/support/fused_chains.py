"""Short chains of launches, and their derivation on a few cores."""

import numpy as np
from chain_steps import MODELS, fresh, move, multiply, patch, shift

import corelane as cl
import corelane.tile as T
from corelane.dataflow.machine.mesh import find_mesh
from corelane.polyhedral import derive

GRID = {"grid": (2, 4), "rows": [1], "columns": [0]}


def program(body, shape=(16, 32)):
    @T.prim_func
    def chain(x: T.Tensor(shape), w: T.Tensor((4, shape[1], shape[1])), out: T.Tensor(shape)):
        body(x, w, out)

    return chain


def derived(body, mesh="n150", shape=(16, 32), **mapping):
    return derive(program(body, shape).kernel, find_mesh(mesh), GRID | mapping)


def agrees(body, shape=(16, 32), **settings):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(0, 9, size).astype(np.float32) for size in (shape, (4, shape[1], shape[1])))
    got, want = np.full((2, *shape), np.nan, np.float32)
    kernel = T.compile(program(body, shape), **{"mesh": "n150", "mapping": GRID} | settings)
    kernel(x, w, got)
    type(body)(body.__code__, body.__globals__ | MODELS, closure=body.__closure__)(x, w, want)
    return np.array_equal(got, want) and cl.check(kernel, x, w, got).status == "proved"


def same_tiles(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    move(h, out, (8, 8))


def then_product(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    multiply(h, w, 0, out, (8, 8), 16)


def with_halo(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    shift(h, x, out, (8, 8), (0, 1))


def unrelated(x, w, out):
    move(x, fresh(x), (8, 8))
    move(x, out, (8, 8))


def layers(x, w, out):
    h = fresh(x)
    move(x, h, (8, 8))
    for layer in range(4):
        g = fresh(x)
        multiply(h, w, layer, g, (8, 8), 8)
        h = fresh(x)
        shift(g, x, h, (4, 8), (1, 0))
    move(h, out, (8, 16))


def two_products(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    for layer in range(2):
        g = fresh(x)
        multiply(h, w, layer, g, (8, 8), 8)
        h = g
    move(h, out, (8, 8))


def by_element(x, w, out):
    h = fresh(x)
    move(x, h, (8, 8))
    patch(x, h, (4, 16))
    move(h, out, (8, 8))
