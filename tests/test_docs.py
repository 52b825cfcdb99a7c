"""Every Python block of the manual runs, in order and as one script a page, and the public names are all listed."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n\n".join(BLOCK.findall(page.read_text())))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("module", "pages"),
    [("corelane.math", ["language.md"]), ("corelane.tile.language", ["tile.md", "sunmmio.md"])],
)
def test_the_languages_names_are_described(module, pages):
    prose = BLOCK.sub("", "".join((ROOT / "docs" / page).read_text() for page in pages))
    described = re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", prose)))
    assert set(import_module(module).__all__) - set(described) == set()


@pytest.mark.parametrize("module", ["corelane", "corelane.ops", "corelane.pytorch", "corelane.compat"])
def test_public_names_are_listed(module):
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert set(import_module(module).__all__) <= listed
