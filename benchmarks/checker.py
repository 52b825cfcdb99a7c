"""The checker's speed, and the long forms of its tests of soundness.

python benchmarks/checker.py speed
python benchmarks/checker.py mutants [SCRIPT...]
python benchmarks/checker.py search [PROGRAMS]
python benchmarks/checker.py counts [PROGRAMS]
"""

import resource
import runpy
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import corelane as cl
from corelane.dataflow.checker.proof import check
from corelane.runtime.driver.verdicts import BUDGET

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests/support"))
NO_KERNEL_OF_THEIR_OWN = {"generate", "tensor_parallel", "view_matmul"}


def measure(example, depth, how):
    """One proof of an 8 x 8 matmul in 128^3 blocks, in a process of its own so that its peak memory is its own."""
    matmul = runpy.run_path(str(ROOT / "examples" / example))["matmul"].using(grid=(8, 8), target="interpreter")
    a, b = (np.broadcast_to(np.float32(0), shape) for shape in ((4096, int(depth)), (int(depth), 4096)))
    kernel = matmul.lower(a, b, np.empty((4096, 4096), np.float32), 128, 128, 128).compiled.kernel
    start = time.process_time()
    verdict = check(kernel, budget=BUDGET) if how == "default" else check(kernel, long=1 << 60)
    seconds = time.process_time() - start
    assert verdict.status == "proved", verdict
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, verdict.events)


def speed(*examples):
    print(f"{'kernel':22}{'check':13}{'depth':>7}{'stepped':>11}{'CPU s':>9}{'peak MB':>9}")
    for example in examples or ("matmul.py", "matmul_semaphores.py"):
        for how, depths in (("default", (4096, 40960)), ("every event", (256, 4096))):
            rows = []
            for depth in depths:
                output = subprocess.check_output([sys.executable, __file__, "measure", example, str(depth), how])
                seconds, peak, events = map(float, output.split())
                rows.append(np.array([events, seconds, peak]))
                print(f"{example:22}{how:13}{depth:7}{events:11,.0f}{seconds:9.2f}{peak:9.0f}")
            print("{:35}{:.1f}x the events, {:.1f}x the time, {:.2f}x the memory".format("", *(rows[1] / rows[0])))


def mutants(*scripts):
    from mutants import judge, launches_of

    total, survivors = Counter(), []
    examples = [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in NO_KERNEL_OF_THEIR_OWN]
    for script in map(Path, scripts) if scripts else examples:
        outcomes = Counter()
        for launch in launches_of(script):
            counts, left = judge(*launch)
            total += counts
            survivors += left
            for line in left:
                print(line)
            outcomes += Counter(outcome for _, outcome in counts.elements())
        print(f"{script.name}: {outcomes.total()} mutants: {dict(outcomes.most_common())}", flush=True)
    for how in sorted({how for how, _ in total}):
        print(f"{how}: {dict(Counter(outcome for h, outcome in total.elements() if h == how).most_common())}")
    rejected = sum(hasattr(cl, outcome) for _, outcome in total.elements())
    harmless = total.total() - rejected - len(survivors)
    print(f"{total.total()} mutants: {rejected} rejected, {harmless} harmless, {len(survivors)} neither")
    return bool(survivors)


def search(programs=2400):
    from interleavings import compare

    outcomes = compare(range(int(programs)), most_states=10_000)
    print(f"{'search':10} {'checker':26} programs  first seeds")
    for (truth, said), seeds in sorted(outcomes.items()):
        print(f"{truth:10} {said:26} {len(seeds):8}  {seeds[:6]}")
    return any(said == "proved" and truth not in ("sound", "too large") for truth, said in outcomes)


def counts(programs=600):
    from counted_programs import SLIPS, compare

    outcomes = compare(range(int(programs)), most_states=1000)
    print(f"{'mutant':18} {'search':10} {'checker':11} programs  first seeds")
    for (kind, truth, said), seeds in sorted(outcomes.items()):
        print(f"{kind:18} {truth:10} {said:11} {len(seeds):8}  {seeds[:6]}")
    proved = [(kind, truth) for kind, truth, said in outcomes if said == "proved"]
    return any(kind in SLIPS or truth not in ("sound", "too large") for kind, truth in proved)


if __name__ == "__main__":
    action, *arguments = sys.argv[1:] or ["speed"]
    actions = {function.__name__: function for function in (speed, measure, mutants, search, counts)}
    sys.exit(int(bool(actions[action](*arguments))))
