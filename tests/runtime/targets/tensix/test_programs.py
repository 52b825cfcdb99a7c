"""Whole programs with their source unchanged: our examples, and other people's."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from blockwise import poisoned
from wormhole_harness import (
    BF16,
    DEVICE_VARIABLE,
    EXAMPLES,
    HAS_LIBTTSIM,
    TARGET,
    error,
    example,
    large,
    needs_libttsim,
    normal,
    quiet,
)

from corelane import DeviceError
from corelane.cli import main
from corelane.ops.pointwise import embedding_kernel
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.targets.tensix import launcher

pytestmark = quiet


def difference(kernel, inputs, out, *rest, **settings):
    results = [out.copy(), out.copy()]
    for target, result in zip((TARGET, "interpreter"), results, strict=True):
        kernel.using(target=target, **settings)(*inputs, result, *rest)
    return error(*results)


@pytest.fixture(autouse=True)
def ran_on_the_device():
    launcher.last_clocks.clear()
    yield
    assert launcher.last_clocks


def matmul_error(name, size, grid, blocks):
    m, k, n = size
    inputs = normal(m, k, dtype=BF16), normal(k, n, dtype=BF16, seed=1)
    return difference(example(name)["matmul"], inputs, poisoned((m, n), np.float32), *blocks, grid=grid)


@pytest.mark.parametrize("name", ["matmul", "matmul_semaphores"])
@pytest.mark.parametrize(
    ("size", "grid", "blocks"),
    [
        ((60, 70, 50), (2, 2), (32, 32, 32)),
        large((200, 96, 300), (1, 2), (64, 128, 32)),
        large((300, 200, 200), (2, 1), (96, 160, 64)),
        large((512, 512, 512), (8, 8), (64, 64, 64)),
    ],
)
def test_matmul(name, size, grid, blocks):
    assert matmul_error(name, size, grid, blocks) < 1e-3


def test_matmul_when_transfers_take_time(monkeypatch):
    """Only wolfpine's cost model would show a missing wait for the NoC."""
    monkeypatch.setenv(DEVICE_VARIABLE, "wolfpine")
    monkeypatch.setenv("TT_SIM_COST_MODEL", "1")
    assert matmul_error("matmul", (64, 96, 64), (2, 2), (32, 32, 32)) < 1e-3
    assert launcher.last_clocks[0] > 1500  # three round trips to DRAM


DESCRIBED = HAS_LIBTTSIM and Path(os.environ["TT_METAL_SIMULATOR"]).with_name("soc_descriptor.yaml").exists()


@pytest.mark.skipif(
    not (DESCRIBED and find_spec("tt_umd")), reason="needs tt-umd, and libttsim with soc_descriptor.yaml"
)
def test_matmul_through_the_driver(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "umd")
    assert matmul_error("matmul", (64, 96, 64), (2, 2), (32, 32, 32)) < 1e-3


def test_elementwise():
    inputs, out = normal(3, 40, 50), poisoned((40, 50), np.float32)
    assert difference(example("elementwise")["multiply_add"], inputs, out, grid=(1, 2)) < 1e-7


@pytest.mark.parametrize(("shape", "dtype", "limit"), [((7, 40), np.float32, 1e-6), large((100, 300), BF16, 1e-3)])
def test_softmax(shape, dtype, limit):
    kernel, rows = example("softmax")["softmax"], 32 if HAS_LIBTTSIM else 12
    assert difference(kernel, [normal(*shape, dtype=dtype)], poisoned(shape, dtype), rows, grid=(1, 1)) < limit


def tile_difference(monkeypatch, program, *arguments, **options):
    results = []
    for target in (TARGET, "interpreter"):
        monkeypatch.setattr(PROCESS, "defaults", Settings(target))
        results.append(example.__wrapped__(f"tile_{program}")[program](*arguments, **options))
    return error(*results)


@pytest.mark.parametrize("size", [(40, 50, 33), large((200, 100, 150))])
def test_tile_gemm_with_uneven_edges(size, monkeypatch):
    a, b = normal(*size[:2], dtype=BF16), normal(*size[1:], dtype=BF16)
    assert tile_difference(monkeypatch, "gemm", a, b, 32, 64, 32, dtype="bfloat16") < 2e-3


@pytest.mark.parametrize(("shape", "rows"), [large((6, 48), 4), large((70, 256), 32), large((9, 1500), 4)])
def test_tile_rms_norm(shape, rows, monkeypatch):
    assert tile_difference(monkeypatch, "rms_norm", normal(*shape), normal(shape[1]), rows) < 1e-6


@pytest.mark.parametrize(
    ("heads", "length", "block", "causal", "dtype"),
    [
        (1, 20, 16, True, BF16),
        large(2, 150, 64, True, BF16),
        large(2, 100, 32, False, np.float32),
        large(1, 128, 64, True, np.float16),
    ],
)
@pytest.mark.slow
def test_tile_flash_attention(heads, length, block, causal, dtype, monkeypatch):
    q, k, v = normal(3, 1, heads, length, block, dtype=dtype)
    name = np.dtype(dtype).name
    assert tile_difference(monkeypatch, "attention", q, k, v, causal, block, block, dtype=name) < 5e-3


SCRIPTS = (
    "matmul",
    "matmul_semaphores",
    "elementwise",
    "softmax",
    "stencil",
    "sharded_attention",
    "sharded_softmax",
    "summa",
    "tile_gemm",
    "tile_rms_norm",
    "tile_attention",
    "tile_cannon",
    "tile_halo",
    "tile_split_k",
)


@needs_libttsim
@pytest.mark.parametrize("script", SCRIPTS)
def test_example_script(script, capsys, monkeypatch):
    monkeypatch.setattr(PROCESS, "defaults", PROCESS.defaults)  # the command changes them
    assert main(["run", "--target", TARGET, str(EXAMPLES / f"{script}.py")]) == 0
    assert "Passed" in capsys.readouterr().out


TUTORIALS = [
    ("elementwise/step_1_single_node_single_tile_block", 32),
    ("broadcast/single_node_broadcast_single_tile_block", 32),
    ("matmul/step_1_single_node_single_tile_block", 32),
    large("broadcast/single_node_broadcast_multitile_blocks", 256),
    *(large(f"{kind}/step_2_single_node_multitile_block", 256) for kind in ("elementwise", "matmul")),
    *(large(f"{kind}/step_3_multinode", 512) for kind in ("elementwise", "matmul")),
    *(large(f"{kind}/step_4_multinode_grid_full", 384) for kind in ("elementwise", "matmul")),
]


@pytest.mark.parametrize(("name", "size"), TUTORIALS)
def test_ttlang_tutorial(name, size, tmp_path):
    from ttl_harness import TUTORIALS, run_edited

    edits = {r"\b(8192|2048)\b": str(size)}
    got, want = (run_edited(TUTORIALS / f"{name}.py", tmp_path, edits, t)["y"] for t in (TARGET, "interpreter"))
    assert error(got.float(), want.float()) <= (3e-3 if "matmul" in name else 0)


@needs_libttsim
def test_ttlang_early_matmul(shared, tmp_path):
    from ttl_harness import run_edited

    source = shared / "programs/custom_dm_matmul.py"
    script = run_edited(source, tmp_path, {r"assert_allclose\(out.*": ""}, TARGET)  # which needs true float32
    assert error(script["out"], script["golden"]) < 2e-3


def test_an_embedding_checks_its_indices_in_the_reader():
    kernel, table = embedding_kernel.using(target=TARGET, mapping={"grid": (1, 2)}), normal(9, 32)
    np.testing.assert_array_equal(kernel(np.int32([8, 0, 3]), table, "int32", "float32"), table[[8, 0, 3]])
    with pytest.raises(DeviceError, match="index 9 is outside a table of 9 rows"):
        kernel(np.int32([8, 9, 3]), table, "int32", "float32")
