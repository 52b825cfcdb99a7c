"""Derived programs give the serial result, are proved, move the predicted bytes, and print as Python that agrees."""

import random

import numpy as np
import pytest
import tile_kernels as tk
from random_tile_programs import random_case, random_mapping, random_mesh

from corelane.dataflow import ir


@pytest.mark.parametrize("seed", range(16))
def test_random_programs(seed):
    case = random_case(seed)
    tk.verified(case.tiled, case.mesh, case.mapping, case.scalars, regular=case.regular)


def random_shape(rng):
    """A kernel, and the value of the size that it leaves dynamic, if any."""
    size = rng.randint(1, 26)
    length, scalars = (ir.Var("n"), {"n": size}) if rng.random() < 0.3 else (size, {})
    if rng.random() < 0.5:
        tiles = [rng.choice([2, 4, 5]) for _ in range(3)]
        return tk.gemm(
            length, rng.randint(1, 26), rng.randint(1, 12), *tiles, rng.randint(0, 3), rng.random() < 0.3
        ), scalars
    group = rng.choice([1, 2, 3])
    masks = {"causal": rng.random() < 0.7, "window": rng.choice([None, None, 5])}
    return tk.attention(
        rng.randint(1, 2), group * rng.randint(1, 2), length, 2, 4, rng.choice([4, 6]), group, **masks
    ), scalars


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_grids_and_mappings(seed):
    rng = random.Random(seed)
    (tiled, scalars), mesh = random_shape(rng), random_mesh(rng)
    tk.verified(tiled, mesh, random_mapping(rng, mesh, len(tiled.launches[0].blocks)), scalars)


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_programs_on_the_host(seed):
    case = random_case(seed)
    expected, found = (tk.arrays_for(case.tiled, case.scalars) for _ in range(2))
    tk.run_serially(case.tiled, expected, case.scalars)
    tk.run_derived(tk.derive(case.tiled, case.mesh, case.mapping), found, case.scalars, "host")
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want)
