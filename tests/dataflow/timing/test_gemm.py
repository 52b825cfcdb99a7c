"""The recommended tile, against a plain search."""

import json
import random
from dataclasses import replace

import pytest

from corelane.cli import main
from corelane.dataflow.machine.catalogue import find_hardware
from corelane.dataflow.timing.gemm import Gemm, Tile


def test_n150_gets_one_tile_beyond_the_powers_of_two_with_its_speed_and_reason(capsys):
    gemm = Gemm(find_hardware("n150"), 4096, 4096, 4096, Tile())
    best = gemm.recommended
    assert best.attainable >= 0.999 * replace(gemm, tile=Tile(128, 160)).attainable > 1.05 * gemm.attainable
    assert "idle" in gemm.reason and any(str(best.tile) in one.action for one in gemm.diagnostics)
    assert best.unshared.attainable <= best.attainable and best.recommended.tile == best.tile

    assert main(["gemm", "--device", "n150", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["recommended_tflops"], record["recommended_reason"]) == (best.attainable / 1e12, gemm.reason)


@pytest.mark.parametrize("seed", range(10))
def test_no_tile_is_much_faster_than_the_recommended_one(seed):
    rng = random.Random(seed)
    sizes = (rng.choice([1, 40, 333, 1000, 2048]) for _ in "mnk")
    gemm = Gemm(find_hardware(rng.choice(["n150", "p150", "h100", "tpu_v5e"])), *sizes, Tile())
    best = gemm.recommended
    assert not best.overflow and best.seconds <= gemm.seconds * (1 + 1e-9)
    for _ in range(100):
        other = replace(gemm, tile=Tile(32 * rng.randint(1, 20), 32 * rng.randint(1, 20), rng.choice([16, 32, 64])))
        assert other.overflow or best.seconds <= 1.061 * other.seconds  # 5%, and 1% of padding in K
        assert other.unshared.attainable <= other.attainable * (1 + 1e-9)
