"""Compares the code that a commit generates with the working tree's: `python tests/release/same_code.py COMMIT`.

Both build the commit's examples, and any scripts named after it, for each target. A refactoring should change none of
the PTX, ELF files, LLVM IR or derived Python. Both sets stay in `--out`, for diff.
"""

import argparse
import filecmp
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from history import ROOT, export, python

EXAMPLES = ("elementwise", "matmul", "matmul_semaphores", "softmax", "stencil", "summa", "sharded_attention")
EXAMPLES += ("tile_attention", "tile_gemm", "tile_rms_norm")
TARGETS = ("host", "cuda", "wormhole")
CODE = {".ptx", ".elf", ".ll", ".py"}


def build(tree, script, target, folder):
    if not folder.exists():
        folder.mkdir(parents=True)
        try:
            python(tree, "-m", "corelane", "build", "--target", target, "-o", folder, script)
        except AssertionError as error:
            print(f"{folder}: {str(error).strip().splitlines()[-1]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("scripts", nargs="*", type=lambda path: Path(path).resolve())
    parser.add_argument("--out", type=Path, default=ROOT / "build/same-code")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    options = parser.parse_args()
    commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "--short", options.commit], text=True).strip()
    before, after = options.out.resolve() / commit, options.out.resolve() / "now"
    subprocess.run(["rm", "-rf", after], check=True)
    (old := options.out.resolve() / f"{commit}-source").mkdir(parents=True, exist_ok=True)  # its path is in the code
    export(commit, old)
    with ThreadPoolExecutor(2) as pool:
        scripts = [*(old / "examples" / f"{name}.py" for name in EXAMPLES), *options.scripts]
        cases = [(script, target, Path(target, script.stem)) for script in scripts for target in options.targets]
        trees = ((old, before), (ROOT, after))
        list(pool.map(lambda job: build(*job), [(tree, s, t, out / at) for s, t, at in cases for tree, out in trees]))
    names = {p.relative_to(out) for out in (before, after) for *_, at in cases for p in (out / at).iterdir()}
    same, *others = filecmp.cmpfiles(before, after, sorted(n for n in names if n.suffix in CODE), shallow=False)
    different = [name for group in others for name in group]
    print(*(f"differs: {name}" for name in different), f"{len(same)} files are the same", sep="\n")
    return int(bool(different) or not same)


if __name__ == "__main__":
    sys.exit(main())
