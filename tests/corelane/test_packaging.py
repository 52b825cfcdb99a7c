import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("codegen", "dataflow", "polyhedral", "runtime")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_package_is_listed():
    found = {
        ".".join(("corelane",) * (top != "corelane") + Path(folder).relative_to(ROOT).parts)
        for top in ("corelane", *FOLDERS)
        for folder, _, files in os.walk(ROOT / top)
        if any(file.endswith(".py") for file in files)
    }
    assert found == set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"])


def test_importing_loads_nothing_heavy():
    loaded = run(sys.executable, "-c", "import corelane, sys; print(*sys.modules)").split()
    assert {"torch", "networkx", "islpy", "llvmlite", "ml_dtypes", "plotly", "rich"}.isdisjoint(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_without_torch(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for top in ("corelane", *FOLDERS):
        shutil.copytree(ROOT / top, source / top, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    if route == "wheel":  # by way of an sdist, as a release would be
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for step in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
            run(*git, *step)
        package = f"git+{source.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
        package,
    )
    shutil.rmtree(source)
    for folder in ("corelane/viewer/assets", "corelane/dataflow/machine/hardware"):
        assert sorted(os.listdir(site / folder)) == sorted(os.listdir(ROOT / folder))
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "corelane"}
    (site / "torch.py").write_text("raise ImportError('torch is not installed')")
    (tmp_path / "check.py").write_text(
        f"import runpy, sys\nrunpy.run_path({str(ROOT / 'examples/matmul.py')!r}, run_name='__main__')\n"
        f"files = [getattr(m, '__file__', None) for n, m in sys.modules.items() if n.startswith('corelane')]\n"
        f"assert any(files) and all(file.startswith({str(site)!r}) for file in files if file)"
    )
    assert "Passed" in run(
        sys.executable,
        site / "bin/corelane",
        "run",
        "check.py",
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
