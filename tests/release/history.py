"""Earlier versions of the project, taken from git history, and running Python against one."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASES = ["da81862"]


def export(commit, folder):
    """Unpack a commit's files into a folder."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    assert archive.returncode == 0, f"{commit} is not in this clone; try `git fetch --unshallow`\n{archive.stderr}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)


def python(tree, *words, folder=None):
    """What Python prints when `corelane` is the one in this tree."""
    environment = os.environ | {"PYTHONPATH": str(tree)}
    command = [sys.executable, *map(str, words)]
    run = subprocess.run(command, cwd=folder or tree, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout
