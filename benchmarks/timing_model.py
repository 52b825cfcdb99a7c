"""How well the timing model agrees with real chips, and how fast it is.

    python benchmarks/timing_model.py noc DIR        errors against Tenstorrent's measurements, by pattern
    python benchmarks/timing_model.py fit DIR        fits the constants to them
    python benchmarks/timing_model.py held-out DIR   fits without some patterns, and gives the errors on those
    python benchmarks/timing_model.py gemm           our matmul, predicted, beside Tenstorrent's published speeds
    python benchmarks/timing_model.py speed          the CPU seconds that the model and the page take

DIR has folders `wormhole` and `blackhole` with the "Noc Estimator" CSV files of tenstorrent/tt-low-level-documentation
(copyright 2025 Tenstorrent AI ULC, CC-BY-4.0).
"""

import argparse
import gc
import math
import random
import runpy
import sys
import time
from collections import defaultdict
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
from noc_patterns import CHIPS, HARNESS, Harness, chip_mesh, read_rows, replay, with_timing

START = {
    **{"transfer": 50, "issue": 20, "interleave": 5, "dram": 50, "dram_read": 10, "dram_short_write": 10},
    **{"multicast": 18, "link_efficiency": 0.95, "dram_efficiency": 0.95},
    **{"core_read_issue": 20, "next_core": 5, "barrier": 5},
}
"""Where every fit starts, on both chips. A constant that the rows say nothing about stays here."""

FOLDS = (
    ("l1_one_to_all", "l1_all_to_all", "dram_sharded_one_from_one"),
    ("l1_one_to_row", "l1_one_to_one", "dram_interleaved_all_from_all"),
    ("l1_one_from_one", "dram_interleaved_one_from_all", "dram_interleaved_all_to_all"),
)

PUBLISHED = (
    # The chip, its grid, the format, the passes, m x k x n, the blocks of our kernel, and Tenstorrent's TFLOP/s.
    ("n150", (8, 8), "bfloat16", 4, (4096, 4096, 4096), 256, 50.53),
    ("n150", (8, 8), "bfloat16", 4, (8192, 8192, 8192), 256, 53.21),
    ("n150", (8, 8), "bfloat16", 4, (16384, 16384, 16384), 256, 54.42),
    ("n150", (8, 8), "bfloat16", 2, (4096, 4096, 4096), 256, 69.31),
    ("n150", (8, 8), "bfloat16", 2, (8192, 8192, 8192), 256, 80.64),
    ("n150", (8, 8), "bfloat16", 2, (16384, 16384, 16384), 256, 86.31),
    ("n150", (8, 8), "bfloat8_b", 1, (2048, 2048, 2048), 256, 110.14),
    ("n150", (8, 8), "bfloat8_b", 1, (4096, 4096, 4096), 256, 148.21),
    ("p150", (10, 11), "bfloat16", 2, (1280, 1408, 1408), 128, 122.69),
    ("p150", (10, 11), "bfloat16", 2, (2560, 2816, 2816), 256, 199.83),
    ("p150", (10, 11), "bfloat16", 2, (5120, 5632, 5632), 256, 239.51),
    ("p150", (10, 11), "bfloat8_b", 1, (2560, 2816, 2816), 256, 377.00),
    ("p150", (10, 11), "bfloat8_b", 1, (5120, 5632, 5632), 256, 471.99),
)
"""Traced runs with every tensor in DRAM, from tt-metal's tech_reports/GEMM_FLOPS. The first six are its tuned ones at
a950cbd, and the rest are "out of box" at 773541a. No constant is fitted to any of them."""


def configured(chip, constants):
    own = {field.name for field in fields(Harness)}
    timing = replace(chip_mesh(chip).hardware.timing, **{k: v for k, v in constants.items() if k not in own})
    return with_timing(chip_mesh(chip), timing), Harness(**{name: constants[name] for name in own})


def ratios(rows, mesh, harness):
    return np.array([replay(row, mesh, harness) / row.cycles for row in rows])


def by_file(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row.file].append(row)
    return groups


def shows(row, name):
    """Whether a constant can change a row's prediction."""
    dram, reading = "dram" in row.memory, "_from_" in row.pattern
    where = {
        **dict.fromkeys(("interleave", "dram", "dram_efficiency"), dram),
        "dram_read": dram and reading,
        "dram_short_write": dram and not reading and row.size < 128,
        "barrier": dram and row.pattern.startswith("all"),
        "multicast": row.mechanism != "unicast",
        "core_read_issue": not dram and reading,
        "next_core": not dram and row.mechanism == "unicast",
    }
    return where.get(name, True)


def fit(chip, rows):
    """Gauss-Newton on the logarithms, with each pattern weighing the same and outliers weighing less."""
    quick = by_file(row for row in rows if row.pattern != "all_to_all" or row.others <= 25)
    sample = [row for group in quick.values() for row in random.Random(0).sample(group, 24)]
    highest = np.array([0 if "efficiency" in name else np.inf for name in START])
    shown = np.array([[shows(row, name) for row in sample] for name in START])

    def residuals(logs, which):
        chosen = [row for row, is_chosen in zip(sample, which, strict=True) if is_chosen]
        return np.log(ratios(chosen, *configured(chip, dict(zip(START, np.exp(logs), strict=True)))))

    logs = np.log(list(START.values()))
    # A least time has no slope until it is the limit, so it starts from the best of a few doublings.
    short = list(START).index("dram_short_write")
    starts = (logs + np.log(2**n) * np.eye(len(logs))[short] for n in range(4))
    logs = min(starts, key=lambda start: np.abs(residuals(start, shown[short])).sum())
    steps = np.diag([-0.03 if "efficiency" in name else 0.4 for name in START])
    for shrink in (1, 1, 0.5, 0.25):
        now, slopes = residuals(logs, shown.any(0)), np.zeros(shown.shape).T
        for n, (step, which) in enumerate(zip(steps * shrink, shown, strict=True)):
            slopes[which, n] = (residuals(logs + step, which) - now[which]) / step.sum()
        weights = 1 / np.maximum(np.abs(now), 0.03)
        normal = slopes.T @ (slopes * weights[:, None]) + 0.3 * np.eye(len(logs))
        logs = np.minimum(logs - np.clip(np.linalg.solve(normal, slopes.T @ (weights * now)), -0.7, 0.7), highest)
    return dict(zip(START, np.exp(logs).tolist(), strict=True))


def print_errors(chip, errors):
    print(f"\n| {chip} | rows | median error | 90th percentile |\n| --- | --- | --- | --- |")
    for name, values in (*sorted(errors.items()), ("all", np.concatenate(list(errors.values())))):
        print(f"| {name} | {len(values)} | {np.median(values):.1%} | {np.percentile(values, 90):.1%} |", flush=True)


def network(command, folder):
    gc.set_threshold(100_000)
    for chip in CHIPS:
        rows = read_rows(folder / chip)
        if not rows:
            sys.exit(f"{folder / chip} has no CSV files")
        groups = by_file(rows)
        if command == "fit":
            print(f"\n{chip}", *(f"{name} = {value:.3g}" for name, value in fit(chip, rows).items()), sep="\n")
            continue
        models = dict.fromkeys(groups, (chip_mesh(chip), HARNESS[chip]))
        for fold in FOLDS if command == "held-out" else ():
            constants = fit(chip, [row for row in rows if row.file not in fold])
            models.update(dict.fromkeys(fold, configured(chip, constants)))
        print_errors(chip, {name: np.abs(ratios(group, *models[name]) - 1) for name, group in groups.items()})


def matmul_call(shape, stored="bfloat16", **settings):
    """The kernel and its tensors, which are never touched."""
    import corelane as cl

    matmul = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "matmul.py"))["matmul"]

    def empty(rows, columns):
        if stored == "bfloat16":
            return np.empty((rows, columns), cl.bfloat16.numpy)
        planes = (np.empty((rows, width), np.uint8) for width in (columns, columns // cl.bfloat8_b.group))
        return cl.Packed.from_bytes(cl.bfloat8_b, *planes)

    m, k, n = shape
    return matmul.using(**settings), empty(m, k), empty(k, n), empty(m, n)


def gemm():
    """The general model stands for code as good as the vendor's. Beside it is the prediction for our back end's."""
    from corelane.dataflow import timing
    from corelane.runtime.driver import predictions

    print("| chip | format, passes | m x k x n | published TFLOP/s | general model | our code |\n" + "| --- " * 6 + "|")
    for chip, grid, stored, passes, shape, block, published in PUBLISHED:
        kernel, *tensors = matmul_call(shape, stored, grid=grid, mesh=chip)
        compiled = kernel.lower(*tensors, block, block, 128).compiled
        cells = [chip, f"{stored}, {passes}", " x ".join(map(str, shape)), f"{published:.1f}"]
        for model in (timing, predictions):
            speed = 2 * math.prod(shape) / model.predict(compiled.kernel, compiled.mesh, fidelity=passes).seconds / 1e12
            cells.append(f"{speed:.1f} ({speed / published:.2f})")
        print("|", " | ".join(cells), "|", flush=True)


def speed():
    import corelane as cl

    print("| 4096^3 on 8 x 8, blocks | model | with advice and page | page |\n" + "| --- " * 4 + "|")
    for blocks in ((256, 256, 128), (128, 128, 64), (32, 32, 32)):
        start = time.process_time()
        picture = cl.view(*matmul_call((4096,) * 3, grid=(8, 8), mesh="n150", fidelity=4), *blocks)
        assert picture.cycles
        modelled = time.process_time() - start
        megabytes = len(picture.html().encode()) / 1e6
        print(f"| {blocks} | {modelled:.1f} s | {time.process_time() - start:.1f} s | {megabytes:.1f} MB |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["noc", "fit", "held-out", "gemm", "speed"])
    parser.add_argument("folder", nargs="?", type=Path, metavar="DIR")
    options = parser.parse_args()
    if options.command in ("gemm", "speed"):
        {"gemm": gemm, "speed": speed}[options.command]()
    elif options.folder is None:
        parser.error(f"{options.command} needs DIR")
    else:
        network(options.command, options.folder)
