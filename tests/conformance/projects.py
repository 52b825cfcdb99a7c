"""Any other project that is written in TT-Lang or TileLang: the scripts and tests in one of its folders.

Files are run as they are, so read them first. Those that look as if they download or load a model are left out.
"""

import os
import re
import sys
from dataclasses import replace
from functools import partial

import tilelang_files
import ttlang_files
from harness import Case, names

from corelane.compat import devices

NEEDS_MORE = r"huggingface|from_pretrained|safetensors|torch\.load|requests|urllib|socket|subprocess|wandb"
IS_PROGRAM = r"__main__|^def test_|^\w+ = ttnn\.open_"
# Of tt-deepseek-v4's production shapes, the first two, with few tokens.
FEWER_SHAPES = (("in SHAPES:", "in SHAPES[:2]:"), (r"\((\d), (1024|4096), 4\b", r"(\1, 64, 4"))
# One says that it hangs a chip. In the other, a sender may take a partial sum that the compute thread is waiting for.
BROKEN = ("topk_iter_hangs", "pre_norm_fn_ksplit")
SMALL_PUZZLES = ((r"(?m)^( +)bench_puzzle\(", r"\1(lambda *args, **kwargs: None)("), (r"= (4096|16384)\n", "= 512\n"))


def prepare(checkout, path):
    """A project's modules are beside its programs, a folder or two above them, or in `src`."""
    sys.path[1:1] = [str(root / folder) for root in (checkout, *checkout.parents[:2]) for folder in (".", "src")]
    os.environ["RUN_TILELANG_SMOKE"] = "1"
    devices._CUDA.update(is_available=lambda: True, device_count=lambda: 1)  # or tests would skip themselves


def case_for(checkout, path):
    text = (checkout / f"{path}.py").read_text(errors="replace")
    case = Case(path, group="programs", select="not benchmark", before=partial(prepare, checkout.absolute()))
    if re.search(NEEDS_MORE, text):
        return replace(case, verdict=("left out", "it needs a model's weights, or the network"))
    if re.search(r"^from inference import", text, re.MULTILINE):
        return replace(case, verdict=("left out", "it imports the whole model"))
    if path in BROKEN:
        case = replace(case, refusal="ProtocolError")
    edits = FEWER_SHAPES if "SHAPES = [" in text else SMALL_PUZZLES if "bench_puzzle" in text else ()
    return replace(case, script=ttlang_files.is_script(text), complaint=ttlang_files.COMPLAINT, edits=edits)


def cases(checkout):
    texts = {path: (checkout / f"{path}.py").read_text(errors="replace") for path in names(checkout, ".", "*.py")}
    if not any("ttnn" in text for text in texts.values()):
        tilelang_files.make_strict()
    is_chosen = partial(re.search, flags=re.MULTILINE)
    return [
        case_for(checkout, path)
        for path, text in texts.items()
        if is_chosen(IS_PROGRAM, text) or is_chosen(ttlang_files.HAS_KERNEL, text)
    ]
