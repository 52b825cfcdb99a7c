"""The Tensix tests run on the chip and the device that the environment chooses: CORELANE_TEST_CHIP names the target.

The larger ones need Tenstorrent's simulator.
"""

import os
import runpy
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise

from corelane.codegen.tensix.chips import CHIPS

TARGET = os.environ.get("CORELANE_TEST_CHIP", "wormhole")
CHIP = CHIPS[TARGET]
DEVICE_VARIABLE = CHIP.variable
BF16 = np.dtype(ml_dtypes.bfloat16)
EXAMPLES = Path(__file__).parents[2] / "examples"
HAS_LIBTTSIM = bool(os.environ.get("TT_METAL_SIMULATOR"))
needs_libttsim = pytest.mark.skipif(not HAS_LIBTTSIM, reason="too slow on wolfpine: set TT_METAL_SIMULATOR")
quiet = pytest.mark.filterwarnings("ignore:.*matrix unit cuts float32")


def large(*values):
    """A parameter that is left to libttsim."""
    return pytest.param(*values, marks=needs_libttsim)


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def error(got, want):
    """Relative, in the Frobenius norm."""
    got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def on_both(function, *inputs, fidelity=3, **settings):
    """A function of blocks on the chip and on the interpreter, as float64 unless the results are integers."""
    got = blockwise(function, *inputs, target=TARGET, fidelity=fidelity, **settings)
    want = blockwise(function, *inputs, target="interpreter", **settings)
    return tuple(x if x.dtype.kind in "biu" else x.astype(np.float64) for x in (got, want))
