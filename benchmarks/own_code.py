"""The timing model's predictions for our own Tensix code, beside the cycles of wolfpine's cost model.

    python benchmarks/own_code.py [--target blackhole] [--keep FILE] [--scripts SCRIPT...] [--only WORD]
    python benchmarks/own_code.py --silicon     the costs of a tile, beside measurements of a Blackhole

Every kernel that each SCRIPT launches gets a row too. They default to the programs in `$CORELANE_SHARED/programs/mesh`.
wolfpine is slow, so FILE keeps its cycles for the next run, by the kernel's name: delete it when the back end changes.
"""

import argparse
import contextlib
import io
import json
import os
import runpy
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import corelane as cl
from corelane.codegen.tensix.pricing import pipeline as unit
from corelane.runtime.driver.session import Settings, session
from corelane.runtime.targets.tensix import launcher
from corelane.viewer.study import Study

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks.own_code_kernels import TUNED, UNSEEN
from benchmarks.own_code_models import MODELS

SILICON = (
    # What was measured, its cycles, the model's, and whether a constant was fitted to it.
    ("unpack a bfloat16 tile", 55.12, unit.UNPACK, True),
    ("unpack a float32 tile", 55.62, unit.UNPACK, True),
    ("unpack a float32 tile to Dst", 126.60, unit.UNPACK_TO_DST, True),
    ("move a bfloat16 tile to Dst", 20.80, unit.MOVE_TO_DST, True),
    ("move a float32 tile to Dst", 22.02, unit.MOVE_TO_DST, True),
    ("pack a bfloat16 tile", 30.87, unit.packing(cl.bfloat16), True),
    ("pack a float32 tile", 43.33, unit.packing(cl.float32), True),
    ("a lone product at fidelity 1", 34.8, unit.PRODUCTS + unit.PHASE, True),
    ("a lone product at fidelity 4", 83.5, unit.PRODUCTS + 4 * unit.PHASE, True),
    ("a lone product at fidelity 2", 51.5, unit.PRODUCTS + 2 * unit.PHASE, False),
    ("unpack a bfloat8_b tile", 55.12, unit.UNPACK, False),
    ("unpack an int32 tile to Dst", 126.00, unit.UNPACK_TO_DST, False),
    ("unpack a pair of bfloat16 tiles", 61.25, 2 * 2048 / unit.UNPACKED_BYTES, False),
    ("unpack a pair of float32 tiles", 61.75, 2 * 4096 / unit.UNPACKED_BYTES, False),
    ("move a bfloat8_b tile to Dst", 21.73, unit.MOVE_TO_DST, False),
    ("pack a bfloat8_b tile", 30.83, unit.packing(cl.bfloat8_b), False),
    ("pack an int32 tile", 44.25, unit.packing(cl.int32), False),
    ("64 of the vector unit's multiply-adds", 65.8, 64, False),
)
"""Products and multiply-adds are slopes in wolfpine 2.2's `tensixbench-blackhole.csv`. The rest are rows of
`lib/OpCost/CostTableBlackhole.inc` in tenstorrent/tt-lang at 07a3bf7, with a 32-bit Dst where the table has both."""


def silicon():
    print(f"| on a Blackhole | measured cycles | the model's | ratio | |\n{'| --- ' * 5}|")
    for name, measured, ours, is_fitted in SILICON:
        use = "fitted" if is_fitted else "held out"
        print(f"| {name} | {measured:.1f} | {ours:.1f} | {ours / measured:.2f} | {use} |")


def run(case, target, observer, on_host):
    with session(defaults=Settings(target, on_host=on_host), observers=[observer]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.redirect_stdout(io.StringIO()):
            case()


def simulated(case, target):
    """The cycles of each kernel that a case launches."""
    os.environ.update({f"CORELANE_{target.upper()}": "wolfpine", "TT_SIM_COST_MODEL": "1"})
    before = []
    run(case, target, lambda _: before.append(sum(launcher.last_clocks)), on_host=False)
    return [*before[1:], sum(launcher.last_clocks)]


def predicted(case, target):
    studies = []
    run(case, target, lambda launch: studies.append(Study(launch)), on_host=True)
    return [(study.kernel.name, study.prediction.cycles) for study in studies]


def script(path):
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def shared_scripts():
    folder = os.environ.get("CORELANE_SHARED")
    return (
        [path for path in sorted(Path(folder, "programs/mesh").glob("*.py")) if path.stem != "common"] if folder else []
    )


def summarise(title, ratios):
    error, span = statistics.median(abs(ratio - 1) for ratio in ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"\n{title}, {len(ratios)} kernels: median error {error:.0%}, ratios from {span}")


def table(title, cases, target, keep):
    print(f"\n| {title} | predicted | simulated | ratio |\n{'| --- ' * 4}|")
    ratios = []
    for name, case in cases.items():
        kept, key = json.loads(keep.read_text()) if keep and keep.exists() else {}, f"{target}: {name}"
        if key not in kept:
            kept[key] = simulated(case, target)
            if keep:
                keep.write_text(json.dumps(kept))
        for (kernel, ours), theirs in zip(predicted(case, target), kept[key], strict=True):
            ratios.append(ours / theirs)
            label = f"{name}: {kernel}" if len(kept[key]) > 1 else name
            print(f"| {label} | {ours:,.0f} | {theirs:,} | {ratios[-1]:.2f} |", flush=True)
    summarise(title, ratios)
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=["wormhole", "blackhole"], default="wormhole")
    parser.add_argument("--keep", type=Path, metavar="FILE")
    parser.add_argument("--scripts", type=Path, nargs="*", default=shared_scripts(), metavar="SCRIPT")
    parser.add_argument("--only", default="", metavar="WORD", help="the cases, or the table, with this in their name")
    parser.add_argument("--silicon", action="store_true")
    options = parser.parse_args()
    if options.silicon:
        sys.exit(silicon())
    scripts = {path.stem: partial(script, path.absolute()) for path in options.scripts}
    ratios = []
    for title, cases in {"tuned on": TUNED, "scripts": scripts, "unseen": UNSEEN, "models": MODELS}.items():
        if chosen := {name: case for name, case in cases.items() if options.only in f"{title} {name}"}:
            ratios += table(title, chosen, options.target, options.keep)
    if not ratios:
        parser.error(f"no case has {options.only!r} in its name")
    summarise("all", ratios)
