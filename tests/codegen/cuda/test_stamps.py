"""Code with time stamps, and measured runs. Without a GPU the code is assembled, and a stand-in plays the driver."""

import ctypes
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from channel_kernels import CASES, arguments
from gpu import PATHS, assemble, cuda_by_default, needs_gpu
from measured_kernels import (
    check_consistent,
    doubled_in_place,
    line_of,
    planted,
    product,
    schedule_of,
    slices,
    work_by_place,
)

import corelane as cl
import corelane.tile as T
from corelane.codegen.cuda import compiler, stamps
from corelane.codegen.llvm.stamps import END, HEADER_WORDS, NEXT
from corelane.runtime.targets.cuda import CUDA, building, devices, driver, measuring
from examples.tile_attention import attention
from examples.tile_gemm import gemm

BF16 = ml_dtypes.bfloat16
rng = np.random.default_rng(0)


def built(kernel, *given, path="native", **constants):
    """The ordinary code and the stamped."""
    with cuda_by_default(path):
        job = kernel.lower(*given, **constants).compiled.job(target=CUDA)
    context = building.context(job, building.default_gpu())
    return compiler.generate(context), stamps.generate(replace(context, kernel=stamps.with_origins(context)[1]))[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm", "wide", "attention"])
def test_stamps_neither_spill_nor_stall_the_tensor_cores(name):
    x = np.empty((1, 1, 1024, 1024 if name != "attention" else 128), BF16)
    if name == "attention":
        plain, stamped = built(T.jit(attention.func), x, x.copy(), x.copy(), True, dtype=T.bfloat16)
    else:
        blocks = 128, 256 if name == "wide" else 128, 64
        plain, stamped = built(T.jit(gemm.func), x[0, 0], x[0, 0].copy(), *blocks, dtype=T.bfloat16)
    assert (stamped.notes, stamped.launches) == (plain.notes, plain.launches) and b"%clock" not in plain.files["ptx"]
    if b"wgmma" not in plain.files["ptx"] or (said := assemble(stamped.files["ptx"], optimise=True)) is None:
        pytest.skip("it takes ptxas, and no GPU other than a Hopper")
    assert " 0 bytes spill stores" in said and "C75" not in said, said
    assert name == "wide" or "the loop of products is pipelined" in "".join(stamped.notes)
    products = (
        [line.split()[0] for line in code.files["ptx"].splitlines() if b"wgmma." in line] for code in (plain, stamped)
    )
    assert sorted(next(products)) == sorted(next(products))


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["send first", "signal between sends", "broadcasts", "moving sender"])
def test_cores_that_talk_keep_their_plan_and_assemble(name, path):
    kernel, grid = CASES[name]
    plain, stamped = built(kernel.using(target="cuda"), *arguments(grid), path=path)
    assert stamped.launches == plain.launches and b"%clock" in stamped.files["ptx"]
    assemble(stamped.files["ptx"])


class StandInDriver:
    """Its device memory is the host's. A stamped launch takes each mark once, 100 ns apart, and spoils its outputs.

    Its multiprocessors count two cycles a nanosecond, each from a start of its own, and one wraps meanwhile.
    """

    def __init__(self):
        self.memory, self.tracks, self.stamped = {}, None, False

    def __getattr__(self, name):
        return lambda *_: 0

    def cuDeviceGetName(self, name, *_):
        name.value = b"Stand-in H100"
        return 0

    def cuDeviceGetAttribute(self, result, number, _):
        result._obj.value = {75: 9, 76: 0, 16: 132, 97: 227 << 10, 38: 50 << 20}[number]
        return 0

    def cuFuncGetAttribute(self, result, *_):
        result._obj.value = 255
        return 0

    def cuEventElapsedTime(self, result, *_):
        result._obj.value = 0.0105 if self.stamped else 0.01
        return 0

    def cuMemAlloc_v2(self, result, size, *_):
        room = ctypes.create_string_buffer(size.value + 256)
        result._obj.value = address = ctypes.addressof(room) + -ctypes.addressof(room) % 256
        self.memory[address] = room
        return 0

    cuMemHostAlloc = cuMemAlloc_v2

    def cuMemFree_v2(self, address):
        del self.memory[address.value]

    def cuMemcpyDtoD_v2(self, to, source, size):
        ctypes.memmove(getattr(to, "value", to), getattr(source, "value", source), size.value)
        return 0

    cuMemcpyHtoD_v2 = cuMemcpyDtoH_v2 = cuMemcpyDtoD_v2

    def cuModuleLoadDataEx(self, module, ptx, *_):
        module._obj.value = 1 + (b"%clock" in ptx)
        return 0

    def cuModuleGetFunction(self, result, module, _):
        result._obj.value = module.value
        return 0

    def cuLaunchKernelEx(self, configuration, function, parameters, _):
        x = ctypes.c_float.from_address(ctypes.c_uint64.from_address(parameters[3]).value)
        assert x.value == 1  # every run starts from what was given
        x.value, self.stamped = 2, function.value == 2
        if self.stamped:
            logs = ctypes.c_uint64.from_address(parameters[4]).value
            self._stamp(np.ctypeslib.as_array((ctypes.c_uint32 * 4096).from_address(logs)), configuration._obj.grid[0])
        return 0

    def _stamp(self, words, cores):
        for number, track in enumerate(self.tracks * cores):
            header, core = words[number * HEADER_WORDS :][:HEADER_WORDS], number // len(self.tracks)
            for mark in range(len(track.marks)):
                fits = header[NEXT] < header[END]
                now = (2**32 - 300 + core * 10**9 + 200 * mark) % 2**32
                words[header[NEXT] // 4 + 2 * mark * (not fits) :][:2] += np.uint32((mark, now) if fits else (1, 200))
                header[NEXT] += 8 * int(fits)
            began = 7 * 10**17 + 1000 * core
            header[stamps.BEGAN :].view(np.uint64)[:] = began, began + 100 * (len(track.marks) - 1)


def test_the_host_side_of_a_measured_run(monkeypatch, tmp_path):
    stand_in, generate = StandInDriver(), stamps.generate

    def watched(context):
        _, (stand_in.tracks,) = made = generate(context)
        return made

    monkeypatch.setattr(driver, "_opened", lambda: stand_in)
    monkeypatch.setattr(devices, "_opened", {})
    monkeypatch.setattr(building, "gpu", devices.properties)
    monkeypatch.setattr(stamps, "generate", watched)
    monkeypatch.setattr(devices.Gpu, "borrow", lambda *_: ctypes.c_uint64(0))
    x = np.ones((32, 64), np.float32)
    view = cl.view(cl.kernel(doubled_in_place, grid=(1, 2), target="cuda"), x, measure=True)
    assert (x == 1).all() and len(stand_in.memory) == 2  # the device's status and its report
    steps = [step for step in slices(view, tmp_path) if step["name"] != "has yet to start"]
    assert {step["dur"] for step in steps} == {0.1} and min(s["ts"] for s in steps if s["core"] == (0, 1)) == 1.0
    assert view.cycles == 1000 + 100 * (max(len(track.marks) for track in stand_in.tracks) - 1)
    assert "measured on the Stand-in H100" in str(view) and "with stamps it takes 1.05x that" in str(view)
    assert schedule_of(view).is_whole and view.html()


# On a GPU.


@needs_gpu
@pytest.mark.parametrize("path", PATHS)
def test_a_planted_slowdown_is_found_at_its_line_and_core(path, tmp_path):
    x = rng.random((64, 128), np.float32)
    view = cl.view(cl.kernel(planted, grid=(2, 2), target="cuda", gpu=path), x, x * 0, 1, 0, 1000, measure=True)
    assert work_by_place(slices(view, tmp_path)).most_common(1)[0][0] == ((1, 0), line_of(planted, "planted"))
    assert schedule_of(view).is_whole
    check_consistent(view)


@needs_gpu
@pytest.mark.parametrize("path", PATHS)
def test_the_stamped_product_is_right(path, monkeypatch, tmp_path):
    a, b = (rng.integers(-3, 4, shape).astype(BF16) for shape in ((256, 1024), (1024, 256)))
    out, stamped = np.full((256, 256), np.nan, np.float32), measuring._GpuBench.stamped

    def fetching(bench, book):
        result, sizes = stamped(bench, book), (ctypes.c_uint64(bench.addresses[2]), ctypes.c_size_t(got.nbytes))
        driver.call("cuMemcpyDtoH_v2", ctypes.c_void_p(got.ctypes.data), *sizes)
        return result

    got = out.copy()
    monkeypatch.setattr(measuring._GpuBench, "stamped", fetching)
    view = cl.view(cl.kernel(product, grid=(2, 2), target="cuda", gpu=path), a, b, out, 128, 64, measure=True)
    assert np.array_equal(got, a.astype(np.float32) @ b.astype(np.float32)) and np.isnan(out).all()
    assert schedule_of(view).is_whole and work_by_place(slices(view, tmp_path))[(1, 1), line_of(product, "product")]


@needs_gpu
def test_a_tensor_on_the_gpu_is_left_as_it_was_and_nothing_is_printed(capsys):
    torch = pytest.importorskip("torch")
    x = torch.ones(32, 64, device="cuda")
    assert cl.view(cl.kernel(doubled_in_place, grid=(1, 2)), x, measure=True).seconds > 0
    assert bool((x == 1).all()) and capsys.readouterr().out == ""
