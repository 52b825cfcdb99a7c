"""What was written against a release, or stored with one, works with today's code."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
from manual import FENCE
from release import surface
from release.history import RELEASES, ROOT, export, python

from corelane.dataflow.machine.mesh import find_mesh

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the releases come from git history"),
]

# Wrong results that a release's manual asserts. Its model took `exp` on a Wormhole for far cheaper than it is:
# 1,130 cycles for a block of 64 x 64, whose code takes 8,750. Its api.md says that predicted times may change.
CORRECTED = {("da81862", "docs/performance.md"): ("0.7 * shallow.cycles", "0.95 * shallow.cycles")}


def each_file(*patterns):
    """Parameters for a release's files that match git's patterns."""
    cases = []
    for commit in RELEASES:
        command = ["git", "-C", ROOT, "grep", "-l", *patterns[:1], commit, "--", *patterns[1:]]
        cases += [line.split(":") for line in subprocess.run(command, capture_output=True, text=True).stdout.split()]
    return pytest.mark.parametrize(("commit", "name"), cases)


@pytest.fixture(scope="session")
def trees(tmp_path_factory):
    return {commit: export(commit, tmp_path_factory.mktemp(commit)) for commit in RELEASES}


@pytest.mark.parametrize("commit", RELEASES)
def test_every_name_and_parameter_is_still_there(commit, trees):
    old, new = (json.loads(python(tree, HERE / "surface.py", trees[commit] / "docs")) for tree in (trees[commit], ROOT))
    assert {"corelane.CircularBuffer.reserve", "a kernel.using", "corelane run --target wormhole"} <= old.keys()
    assert surface.breaks(old, new) == []


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "`c` is gone"),
        (lambda x, b=1, *, c=2: 0, "`a` is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "`b` is gone or has moved"),
        (lambda a, *, b=1, c=2: 0, "`b` is gone or has moved"),
        (lambda a, /, b=1, *, c=2: 0, "`a` is gone"),
        (lambda a, b, *, c=2: 0, "the default of `b` was 1"),
        (lambda a, b=1, *, c=2, d: 0, "`d` is new"),
        (3, "cannot be called"),
    ],
)
def test_the_comparison_sees_a_break(changed, why):
    old = {"f": surface.parameters(lambda a, b=1, *, c=2: 0)}
    found = surface.breaks(old, {"f": surface.parameters(changed)})
    assert why in " ".join(found) if why else not found
    assert surface.breaks(old, {}) == ["f is gone"]


@each_file("import", "examples/*.py")
def test_an_example_runs(commit, name, trees, tmp_path, monkeypatch):
    words = [trees[commit] / name]
    if name == "examples/generate.py":  # on a small model with random weights, which needs no download
        from transformers import GPT2Config, GPT2LMHeadModel

        GPT2LMHeadModel(GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2)).save_pretrained(tmp_path)
        words += ["--block", "--model", tmp_path]
    if name == "examples/tensor_parallel.py":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        words = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, *words]
    said = python(ROOT, *words, folder=tmp_path)
    assert "Passed" in said or name in ("examples/generate.py", "examples/view_matmul.py")


@each_file("^```python", "README.md", "docs/*.md")
def test_a_page_of_the_manual_runs(commit, name, trees, tmp_path):
    blocks = [text for kind, text in FENCE.findall((trees[commit] / name).read_text()) if kind == "python"]
    text = "\n\n".join([*blocks, "print('The end')"])
    if correction := CORRECTED.get((commit, name)):
        assert correction[0] in text
        text = text.replace(*correction)
    (tmp_path / "page.py").write_text(text)
    assert "The end" in python(ROOT, "page.py", folder=tmp_path)


@pytest.mark.parametrize("commit", RELEASES)
def test_hardware_files_load(commit, trees):
    files = [path for path in trees[commit].glob("*/**/*.toml") if "version = " in path.read_text()]
    assert len(files) > 10 and all(min(find_mesh(str(path)).grid) > 0 for path in files)


@pytest.mark.parametrize("commit", RELEASES)
def test_pickles_load(commit, trees, tmp_path):
    python(trees[commit], HERE / "stored.py", "write", tmp_path / "model")
    assert "Passed" in python(ROOT, HERE / "stored.py", "read", tmp_path / "model")
