"""Runs other people's programs, with their kernels unchanged, and prints what becomes of each file, in what CPU time.

    python tests/conformance/run.py CHECKOUT [--audit] [--target T] [--mode run|build|compare] [WORD ...]

CHECKOUT is one of TileLang, of Sunmmio's TileLang, of TT-Lang, or a folder of another project's programs. Each file
runs in its own process, and new tensors start as NaN. A file is

    ok          if it meets its reference
    unchecked   if it runs and compares nothing. --audit finds these: it runs a file again, and spoils every result
    refused     if Corelane says why it cannot run it, and "rightly refused" if the file is known to be broken
    left out    if it needs what is no part of the language, such as its own project's compiler

and else wrong, failed or timed out. With --target, one that fails on the host too is "not on the host". The modes:

    run       The file runs on the target, and is held to its own tolerances.
    build     The host runs the kernels as they are derived for the target, and each is also compiled for it.
    compare   Each kernel's first launch is also repeated on the target, a simulator, and must agree with the host's.
"""

import argparse
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import harness
import projects
import sunmmio_examples
import tilelang_files
import torch
import ttlang_files


def cases_of(checkout):
    found = (dialect.cases(checkout) for dialect in (sunmmio_examples, tilelang_files, ttlang_files, projects))
    return next(filter(None, found), [])


def cpu_seconds():
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*", metavar="WORD", help="take only the files whose paths hold one of these")
    parser.add_argument("--audit", action="store_true", help="see that each file fails if its results are wrong")
    parser.add_argument("--target")
    parser.add_argument("--mode", choices=("run", "build", "compare"), default="run")
    parser.add_argument("--serial", action="store_true", help="run the blocks in turn, without deriving a program")
    parser.add_argument("--tests", type=int, default=0, metavar="N", help="run only N of a file's tests, evenly spread")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each file")
    parser.add_argument("--verbose", action="store_true", help="show the end of what a failing file printed")
    options = parser.parse_intermixed_args()
    if not (cases := cases_of(options.checkout)):
        parser.error(f"{options.checkout} has no programs of TileLang or TT-Lang")
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills every new tensor with NaN
    harness.preload()
    counts = defaultdict(Counter)
    for case in (case for case in cases if not options.words or any(word in case.path for word in options.words)):
        start = cpu_seconds()
        word, detail, printed = harness.outcome(case, options)
        counts[case.group][word] += 1
        detail = detail.replace(f"{options.checkout.absolute()}/", "")[:240] + (case.note and f" ({case.note})")
        print(f"{word:15} {cpu_seconds() - start:5.1f} s  {case.path}.py  {detail}", flush=True)
        if options.verbose and word != "ok" and printed:
            print(*(f"       {line[:200]}" for line in printed.splitlines()[-30:]), sep="\n", flush=True)
    for group, words in counts.items():
        others = "".join(f"; {word}: {count}" for word, count in words.most_common() if word != "ok")
        print(f"{group}: {words['ok']} of {words.total()} files pass{others}")
    return any(words[word] for words in counts.values() for word in ("wrong", "failed", "timed out"))


if __name__ == "__main__":
    sys.exit(main())
