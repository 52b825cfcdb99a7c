"""Every block of code in the manual runs, and the files, links and commands that it names exist."""

import ast
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from commands import in_process
from manual import FENCE, PAGES, ROOT, blocks, quoted

from corelane.cli import make_parser
from corelane.dataflow.machine.mesh import find_mesh

pytestmark = pytest.mark.slow
PROGRAMS = ("corelane", "make", "pip", "python", "torchrun")
COMMANDS = [line.partition(" #")[0].strip() for p in PAGES for b in blocks(p, "sh") for line in b.splitlines()]


def each_page(language=None):
    pages = [page for page in PAGES if language is None or blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def output_of(*command, folder):
    settings = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = os.environ | settings | ({"CUDA_VISIBLE_DEVICES": ""} if "torch.distributed.run" in command else {})
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def is_python(text):
    try:
        return bool(ast.parse(text))
    except SyntaxError:
        return False


@each_page("python")
def test_the_python_runs(page, tmp_path):
    """A page's blocks are one script. Python in a `text` block is something that the script prints."""
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page, "python")))
    printed = " ".join(output_of(sys.executable, "page.py", folder=tmp_path).split())
    for text in filter(is_python, blocks(page, "text")):
        assert " ".join(text.split()) in printed


@each_page("toml")
def test_the_hardware_files_load(page, tmp_path):
    for number, text in enumerate(blocks(page, "toml")):
        (path := tmp_path / f"{number}.toml").write_text(text)
        assert min(find_mesh(str(path)).grid) > 1


# `make test` is what runs this test.
@pytest.mark.filterwarnings("ignore:Wormhole's matrix unit")
@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "make test"])
def test_the_command_runs(command, tmp_path, monkeypatch, capsys):
    for name in ("Makefile", "examples", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    match shlex.split(command):
        case ["corelane", *words]:
            assert in_process(*words) == 0
            said = capsys.readouterr().out
        case ["python", *words]:
            said = output_of(sys.executable, *words, folder=tmp_path)
        case ["torchrun", *words]:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
            said = output_of(sys.executable, "-m", "torch.distributed.run", *meeting, *words, folder=tmp_path)
            assert said.count("Passed") == 2
        case ["make", "demo"]:  # with this environment, in place of a new one
            this_one = ["--old-file=.venv/core", f"BIN={Path(sys.executable).parent}"]
            said = output_of("make", *this_one, "demo", folder=tmp_path)
            assert "NumPy's BLAS" in said and "proved" in (tmp_path / "view.html").read_text()
        case _:
            pytest.fail("this test does not know how to run that")
    assert "Passed" in said if "examples/" in command else said


@each_page()
def test_no_code_hides_in_other_blocks(page):
    assert {kind for kind, _ in FENCE.findall(page.read_text())} <= {"python", "sh", "toml", "text"}
    assert "```" not in FENCE.sub("", page.read_text())
    for text in blocks(page, "text"):
        assert not any(line.split(" ")[0] in PROGRAMS for line in text.splitlines())
        assert blocks(page, "python") or not is_python(text)


@each_page()
def test_commands_in_the_prose_are_well_formed(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for span in quoted(page.read_text()):
        match span.split():
            case ["corelane", *words] if "SCRIPT" in words or words[-1:] == ["script.py"]:
                words = [word.strip("[]") for word in words]
                make_parser().parse_args([__file__ if word in ("SCRIPT", "script.py") else word for word in words])
            case ["make", goal]:
                assert f"\n{goal}:" in (ROOT / "Makefile").read_text()
            case ["pip", "install", *_, what]:  # the name on PyPI is not ours
                assert not what.strip("'\"").startswith("corelane")
                assert set(re.findall(r"\[(\w+)\]", what)) <= set(extras)


@each_page()
def test_the_files_that_it_names_exist(page):
    folders = "benchmarks|codegen|corelane|dataflow|docs|polyhedral|runtime|tests|examples"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/.]*\w", " ".join(quoted(page.read_text())))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page()
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readmes_figures_are_the_benchmarks():
    ratio = re.compile(r"\b\d+(?:\.\d+)?x\b")
    quotes = set(ratio.findall(PAGES[0].read_text()))
    assert quotes and quotes <= set(ratio.findall((ROOT / "docs/benchmarks.md").read_text()))


def test_the_passes_are_listed_in_order():
    from corelane.codegen.cuda import compiler as cuda
    from corelane.codegen.host import compiler as host
    from corelane.codegen.tensix import compiler as tensix
    from corelane.dataflow.passes.lists import LEGALISE, PREPARE

    for passes in (LEGALISE, PREPARE, host.PASSES, cuda.PASSES, tensix.PASSES):
        assert (
            f"| {', '.join(f'`{each.__name__}`' for each in passes)} |" in (ROOT / "docs/architecture.md").read_text()
        )
