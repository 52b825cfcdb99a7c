"""How good the polyhedral stage's mappings are. Every time here but the last table's is the timing model's prediction.

python benchmarks/mapping.py reads              a skinny product beside its DRAM time, and how often windows are read
python benchmarks/mapping.py faults             a disabled row and a slow link; no multicast
python benchmarks/mapping.py search [MESH] [odd]  the chosen mapping beside the best of all the candidates
python benchmarks/mapping.py by-hand [MESH...]  derived kernels beside explicit ones
python benchmarks/mapping.py stage              the CPU seconds that the stage takes
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import mapping_by_hand as by_hand
import mapping_kernels as kernels
import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import printer
from corelane.dataflow.machine.mesh import find_mesh
from corelane.dataflow.passes.lists import TIDY
from corelane.dataflow.passes.manager import PassContext, run_passes
from corelane.polyhedral import Derivation, derive
from corelane.runtime.driver.predictions import predict

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import matmul, summa, tile_attention

KINDS = {
    "square product": lambda: kernels.product(1024, 1024, 512, 128, 128, 128),
    "ragged product": lambda: kernels.product(1280, 640, 256, 64, 64, 64),
    "skinny product": lambda: kernels.product(64, 64, 16384, 64, 64, 128),
    "32 rows by a matrix": lambda: kernels.product(32, 1024, 2048, 32, 64, 128),
    "batched product": lambda: kernels.product(128, 128, 256, 64, 64, 128, batch=24),
    "causal attention": lambda: tile_attention.attention.get_tir(
        batch=1, heads=4, kv_heads=2, length=1024, dim=64, bm=64, dtype=T.bfloat16
    ),
    "decode attention": lambda: kernels.decode(32, 128, 16384, 128),
    "convolution": lambda: kernels.convolution(72, 128, 64, 64, 128),
    "stencil": lambda: kernels.stencil(1024, 64),
    "scaled sum": lambda: kernels.scaled_sum(1024, 1024, 64),
    "transpose": lambda: kernels.transpose(1024, 1024, 64),
    "column sums": lambda: kernels.column_sums(4096, 256, 64),
    "two-pass norm": lambda: kernels.two_pass_norm(1024, 1024, 32, 256),
}

# Sizes that suit no grid, and rarer kinds.
ODD = {
    "tall product": lambda: kernels.product(2304, 192, 384, 96, 64, 128),
    "product of a few blocks": lambda: kernels.product(192, 320, 4096, 64, 64, 256),
    "float32 product": lambda: kernels.product(640, 768, 192, 64, 128, 64, dtype=T.float32),
    "grouped attention": lambda: tile_attention.attention.get_tir(
        batch=2, heads=6, kv_heads=2, length=384, dim=64, bm=64, causal=False, dtype=T.bfloat16
    ),
    "short decode attention": lambda: kernels.decode(32, 64, 3072, 64),
    "wide convolution": lambda: kernels.convolution(40, 192, 32, 64, 64),
    "gated products": lambda: kernels.gated_products(512, 768, 256, 64),
    "row maxima": lambda: kernels.row_maxima(320, 6144, 32, 128),
    "outer sum": lambda: kernels.outer_sum(1536, 640, 64),
    "triangular product": lambda: kernels.triangular_product(768, 384, 64),
}


def table(*headings):
    print(f"\n| {' | '.join(headings)} |\n{'| --- ' * len(headings)}|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def predicted(derivation, mesh=None):
    return predict(run_passes(derivation.kernel, TIDY, PassContext()), mesh or derivation.mesh)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


def agree(found, wanted):
    found, wanted = (np.asarray(x).astype(float) for x in (found, wanted))
    assert np.linalg.norm(found - wanted) < 1e-2 * np.linalg.norm(wanted)


def reads():
    mesh = find_mesh("n150")
    table("64 x 64 x 65536 on the n150", "cycles", "over reading its inputs", "mapping")
    for dtype, mapping in ((T.bfloat16, None), (T.float32, None), (T.bfloat16, {"split": False})):
        derivation = derive(kernels.product(64, 64, 65536, 64, 64, 128, dtype=dtype).kernel, mesh, mapping)
        cycles, least = predicted(derivation).cycles, derivation.traffic()[0] / mesh.hardware.dram_rate
        row(dtype, f"{cycles:,.0f}", f"{cycles / least:.2f}x", derivation.summary)
    table(
        "overlapping windows on the n150",
        "reads of each cell",
        "if asked to exchange",
        "with no frames or halos",
        "mapping",
    )
    windows = {
        "stencil, 2048^2 in tiles of 32": (kernels.stencil(2048, 32), 2048**2 * 4),
        "the same, reaching 4 cells": (kernels.stencil(2048, 32, 4), 2048**2 * 4),
        "3 x 3 convolution, 144 x 128 x 64": (kernels.convolution(144, 128, 64, 64, 128), (144 * 128 + 9 * 64) * 128),
        "the same, 224 x 224 x 32": (kernels.convolution(224, 224, 32, 64, 224), (224 * 224 + 9 * 64) * 64),
    }
    for name, (program, nbytes) in windows.items():
        mappings = None, {"exchange": True}, {"exchange": False, "resident": False}
        chosen, *others = (derive(program.kernel, mesh, mapping) for mapping in mappings)
        counts = predicted(chosen).dram_bytes[0], *(other.traffic()[0] for other in others)
        row(name, *(f"{count / nbytes:.3f}" for count in counts), chosen.summary)


def faults():
    slow = '[cores]\ndisabled_rows = [3]\n[network]\nslow_links = [{{ between = {}, link = "4 B/cycle" }}]'
    changes = {
        "a disabled row, and a slow link in a row": (slow.format([[2, 3], [2, 4]]), None),
        "the same, with the link in a column": (slow.format([[7, 8], [8, 8]]), None),
        "no multicast": ("[network]\nmulticast = false", {"share": False}),
    }
    program, a, b = kernels.product(1024, 1024, 1024, 128, 128, 128), normal(1, 1024, 1024), normal(1, 1024, 1024)
    table("1024^3 on an n150 with", "cycles", "the healthy mapping, or each core reading", "gain", "mapping")
    for name, (text, other) in changes.items():
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "chip.toml")).write_text(f'version = 1\nbase = "n150"\n{text}')
            agree(T.compile(program, out_idx=2, mesh=str(path))(a, b), a.astype(np.float32) @ b.astype(np.float32))
            mesh = find_mesh(str(path))
        aware, unaware = derive(program.kernel, mesh), derive(program.kernel, find_mesh("n150"), other)
        ours, theirs = (predicted(each, mesh).cycles for each in (aware, unaware))
        row(name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}x", aware.summary)


def placed(tiled, mesh):
    """With private memories, a large matrix is cut along both its axes, and a thin one or a stack along one."""
    if not mesh.private_dram:
        return None
    placements = {}
    for tensor in tiled.tensors:
        shape = [size.value for size in tensor.shape]
        is_stack = sum(size > 1 for size in shape) > 2
        axes = [axis for axis, size in enumerate(shape) if size >= (16 if is_stack else 128)][: 1 if is_stack else 2]
        if axes and tensor.name not in ("w", "gain"):
            placements[tensor.name] = ir.Placement(axes[0], axes[-1], line=len(axes) == 1)
    return placements


def search(name="n150", which="usual"):
    mesh, ratios = find_mesh(name), []
    table(f"on the {name}", "candidates timed", "chosen, cycles", "over the best", "chosen mapping")
    for kind, make in {"usual": KINDS, "odd": ODD}[which].items():
        tiled = make().kernel
        chosen = derive(tiled, mesh, placements=placed(tiled, mesh))
        (mapper,), times = chosen.mappers, {}
        for candidate in [*mapper.ranking, *mapper.considered()]:
            derivation = Derivation(tiled, mesh, [mapper], [mapper.plan(*candidate)], None, None)
            if (text := printer.kernel(derivation.kernel)) not in times:
                times[text] = predicted(derivation).cycles
        first = next(iter(times.values()))
        ratios.append(first / min(times.values()))
        row(kind, len(times), f"{first:,.0f}", f"{ratios[-1]:.2f}x", chosen.summary)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.3f}x, worst {max(ratios):.2f}x")


def explicit(*meshes):
    def compare(name, program, inputs, shape, variants, **settings):
        """The explicit kernel counts with its best variant. All are run on the host, and must agree."""
        wanted, found = (np.full(shape, np.nan, ml_dtypes.bfloat16) for _ in range(2))
        derived = T.compile(program, **settings)
        arguments = [x[None] for x in (*inputs, wanted)] if program.kernel.name == "product" else (*inputs, wanted)
        derived(*arguments)
        times = [cl.view(kernel, *inputs, found, *extra).cycles for kernel, *extra in variants]
        best, *extra = variants[times.index(min(times))]
        best(*inputs, found, *extra)
        agree(found, wanted)
        cycles = cl.view(derived, *arguments).cycles
        row(name, f"{cycles:,.0f}", f"{min(times):,.0f}", f"{cycles / min(times):.2f}x")

    table("kernel", "derived, cycles", "explicit", "ratio")
    meshes = meshes or ("n150", "p150", "sunmmio")
    for mesh, grid in (pair for pair in (("n150", (9, 8)), ("p150", (10, 12))) if pair[0] in meshes):
        inputs, grids = (normal(32, 128), normal(16384, 128), -normal(16384, 128)), [(2, 8), (4, 8), (8, 8), grid]
        variants = [(by_hand.decode.using(mesh=mesh, grid=each), 128) for each in grids]
        compare(
            f"decode attention, {mesh}", kernels.decode(32, 128, 16384, 128), inputs, (32, 128), variants, mesh=mesh
        )
        height = 2 * grid[0] * grid[1]
        inputs, variants = (
            (normal(height, 128, 64), normal(3, 3, 64, 64)),
            [(by_hand.convolution.using(mesh=mesh, grid=grid),)],
        )
        compare(
            f"convolution, {mesh}",
            kernels.convolution(height, 128, 64, 64, 128),
            inputs,
            (height, 128, 64),
            variants,
            mesh=mesh,
        )
        inputs = normal(2048, 512), normal(512, 2048)
        variants = [(matmul.matmul.using(mesh=mesh, grid=each), 128, 128, 128) for each in ((8, 8), grid)]
        compare(
            f"SUMMA, {mesh}",
            kernels.product(2048, 2048, 512, 128, 128, 128),
            inputs,
            (2048, 2048),
            variants,
            mesh=mesh,
        )
    if "sunmmio" not in meshes:
        return
    inputs, program = (normal(32, 128), normal(16384, 128), -normal(16384, 128)), kernels.decode(32, 128, 16384, 128)
    variants = [(T.compile(by_hand.sharded_decode(32, 128, 16384, 128), mesh="sunmmio"),)]
    placements = {"k": by_hand.LINE, "v": by_hand.LINE}
    compare("decode attention, sunmmio", program, inputs, (32, 128), variants, mesh="sunmmio", placements=placements)
    inputs, program = (normal(128, 128, 64), normal(3, 3, 64, 64)), kernels.convolution(128, 128, 64, 64, 128)
    variants, placements = [(by_hand.sharded_convolution,)], {"x": by_hand.LINE, "out": by_hand.LINE}
    compare("convolution, sunmmio", program, inputs, (128, 128, 64), variants, mesh="sunmmio", placements=placements)
    sizes, inputs = (1024, 1024, 1024, 128, 128, 128, "bfloat16"), (normal(1024, 1024), -normal(1024, 1024))
    variants = [(T.compile(make(*sizes), mesh="sunmmio"),) for make in (summa.by_hand, summa.by_gathering)]
    placements = dict.fromkeys("ABC", summa.BLOCKED)
    compare(
        "SUMMA, sunmmio", summa.plain(*sizes), inputs, (1024, 1024), variants, mesh="sunmmio", placements=placements
    )


def stage():
    for module in ("islpy", "networkx"):
        start = time.process_time()
        __import__(module)
        print(f"Importing {module}: {time.process_time() - start:.2f} s")
    huge = {
        "product, 1048576^3": lambda: kernels.product(1 << 20, 1 << 20, 1 << 20, 128, 128, 128),
        "product, 64 x 64 x 2^28": lambda: kernels.product(64, 64, 1 << 28, 64, 64, 128),
        "stencil, 1048576^2": lambda: kernels.stencil(1 << 20, 32),
    }
    meshes = "generic", "h100", "n150", "p150"
    table("CPU seconds, with nothing remembered", *meshes)
    for kind, make in (KINDS | huge).items():
        tiled, seconds = make().kernel, []
        for name in meshes:
            mesh, start = find_mesh(name), time.process_time()
            derive(tiled, mesh)
            seconds.append(f"{time.process_time() - start:.2f}")
        row(kind, *seconds)


if __name__ == "__main__":
    commands = {"reads": reads, "faults": faults, "search": search, "by-hand": explicit, "stage": stage}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
