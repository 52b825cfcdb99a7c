"""What the host does with its caches: reading their sizes, and streaming large results past them."""

from dataclasses import replace

import numpy as np
import pytest

import corelane as cl
from corelane.codegen.host import compiler
from corelane.codegen.host.caches import Caches, on_linux
from corelane.codegen.host.cpu import find_cpu
from corelane.runtime.targets.host import launcher
from examples.elementwise import multiply_add

TINY = replace(find_cpu(), caches=Caches(last=2048))
only_x86 = pytest.mark.skipif(not find_cpu().is_x86, reason="only x86 streams")


def test_a_shared_second_level_is_divided_and_a_damaged_entry_is_left_out(tmp_path):
    entries = [("Data", 1, "48K", "101"), ("Instruction", 1, "32K", "101"), ("Unified", 2, "2M", "01,00000001")]
    for number, entry in enumerate([*entries, ("Unified", 3, "", "ffff")]):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), entry, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert on_linux(tmp_path) == {1: 48 << 10, 2: 1 << 20} and on_linux(tmp_path / "missing") == {}


@cl.kernel(grid=(2, 1))
def move(x, out, block):
    ring = cl.CircularBuffer(block, x.dtype)

    @cl.datamovement
    def both():
        for i, j in cl.distribute(out, block):
            with ring.reserve() as slot:
                cl.copy(x.block(i, j), slot).wait()
            with ring.wait() as slot:
                cl.copy(slot, out.block(i, j)).wait()


@only_x86
@pytest.mark.parametrize(("block", "pitch"), [((2, 520), 1101), ((4, 32), 1104)])
def test_streamed_results_are_right_at_every_alignment(block, pitch, monkeypatch):
    monkeypatch.setattr(launcher, "cpu_of", lambda job: TINY)
    monkeypatch.setattr("corelane.runtime.cache.store", lambda *entry: None)
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 9, 1100)).astype(np.float32)
    for kernel, inputs, wanted in ((multiply_add.using(), (a, b, c), a * b + c), (move.using(), (a,), a)):
        for offset in range(17):
            memory = np.full(9 * pitch + 17, np.nan, np.float32)
            out = memory[offset : offset + 9 * pitch].reshape(9, pitch)[:, :1100]
            kernel(*inputs, out, block)
            assert np.array_equal(out, wanted) and np.isnan(memory).sum() == memory.size - out.size


@only_x86
@pytest.mark.slow
def test_only_a_large_result_is_streamed():
    x, out = np.ones((2, 64, 64), np.float32)
    for launch in (multiply_add.lower(x, x, x, out), move.lower(x, out, (32, 32))):
        kernel = launch.compiled.job().kernel
        streams = [
            b"movnt" in compiler.compile_kernel(kernel, frozenset(), cpu, True).files["s"] for cpu in (TINY, find_cpu())
        ]
        assert streams == [True, False]
