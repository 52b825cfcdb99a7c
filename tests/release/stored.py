"""What a model may hold when it is pickled: `python stored.py write FILE` with one version, `read` with another."""

import pickle
import sys
from pathlib import Path

import numpy as np

import corelane as cl
import corelane.tile as T
from corelane import ops


@cl.kernel(grid=(1, 1))
def fill(out):
    @cl.compute
    def compute():
        out[0] = 7


@T.jit
def double(a):
    a: T.Tensor((4,), "float32")
    out = T.empty(a.shape, a.dtype)
    with T.Kernel(1):
        for i in T.Parallel(a.shape[0]):
            out[i] = 2 * a[i]
    return out


def values():
    cut = cl.placement.row_shard(0)
    types = [cl.bfloat16, cl.int8, T.float16, T.int32]
    functions = [cl.math.gelu, cl.cdiv, cl.maximum, cl.where, ops.linear, ops.attention]
    return [*types, *functions, cut, cl.Shards, cl.Verdict, cl.Tensor, cl.CompileError, fill, double]


if sys.argv[1] == "write":
    variants = fill.using(target="interpreter"), double.using(mapping={"share": False})
    shards = cl.Shards(np.arange(8.0).reshape(4, 2), cl.placement.row_shard(0), (2, 1))
    Path(sys.argv[2]).write_bytes(pickle.dumps((values(), shards, *variants)))
else:
    same, shards, fill_variant, double_variant = pickle.loads(Path(sys.argv[2]).read_bytes())
    assert same == values() and shards.gather().ravel().tolist() == list(range(8))
    fill_variant(out := np.zeros(4, np.float32))
    assert double_variant(out).tolist() == [14, 0, 0, 0]
    print("Passed")
