"""Kernels over torch.distributed, with gloo on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


def output(*arguments):
    settings = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = {**os.environ, **settings, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=400, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    printed, complaints = output(Path(__file__).with_name("ranks_program.py"), tmp_path_factory.mktemp("ranks"))
    print(complaints)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("size", [2, 4])
def test_ranks_match_one_process(found, size):
    assert len(found[f"results {size}"]) == size
    for errors in found[f"results {size}"]:
        assert len(errors) == {2: 6, 4: 9}[size] and all(error < 1e-4 for error in errors.values()), errors


def test_ranks_that_disagree_all_say_so_and_go_on(found):
    for rank in found["misuse 2"]:
        assert {rank[case]["error"] for case in ("shapes", "shards", "unwrapped", "names")} == {"ArgumentError"}
        assert "rank 0: all_gather_matmul(float32[8, 4]" in rank["shapes"]["message"]
        assert "rank 1: all_gather_matmul(float32[10, 4]" in rank["shapes"]["message"]
        assert "whose shard is [5, 4]" in rank["shards"]["message"]
        assert "on_shards" in rank["unwrapped"]["message"]
        assert rank["afterwards"] == 8 * 4 * 4


def test_on_shards_loses_no_placement_and_no_write(found):
    for rank in found["misuse 2"]:
        assert (rank["written in place"], rank["transposed"]) == (0, 16)
        assert rank["refused"] == ["ArgumentError"] * 10


def test_a_killed_rank_is_an_error_on_the_other(found):
    survivor, victim = found["killed 2"]
    assert (survivor["error"], victim) == ("DeviceError", "died") and "ranks_program.py" in survivor["message"]


def test_a_rank_that_never_calls_is_an_error_after_the_timeout(found):
    waiting = found["absent 2"][0]
    assert waiting["error"] == "DeviceError" and "Timed out waiting 2000ms" in waiting["message"]
