import json
import subprocess
import sys

import pytest

from corelane.cli import main
from corelane.compat.tilelens import (
    BoundType,
    PerformanceAnalyzer,
    Precision,
    RooflineModel,
    TileConfig,
    get_hardware,
    list_available_hardware,
)

EXAMPLE = "gemm -M 4096 -N 4096 -K 4096 --device h100 --precision bf16 --tile-m 128 --tile-n 128 --tile-k 64"


def command(capsys, line):
    status = main(line.split())
    return status, *capsys.readouterr()


def analysed(device, sizes=(4096, 4096, 4096), **tile):
    return PerformanceAnalyzer(get_hardware(device)).analyze_gemm(*sizes, TileConfig(**tile))


def test_without_reuse_we_get_tilelens_own_figures_and_with_it_the_gemm_is_compute_bound():
    report = analysed("nvidia_h100_sxm")
    plain, ours, tile = report.no_reuse_result, report.roofline_result, report.tile_result
    assert (round(plain.attainable_tflops), round(plain.execution_time_ms, 3)) == (211, 0.651)
    assert (round(plain.operational_intensity), round(plain.ridge_point), plain.bound_type) == (63, 295, "MEMORY_BOUND")
    assert (tile.total_sram_required_kb, round(tile.total_waves, 2)) == (128, 7.76)
    assert ours.bound_type is BoundType.COMPUTE_BOUND
    assert ours.attainable_tflops == pytest.approx(989 * 1024 / (8 * 132))
    assert report.optimal_tile_config == TileConfig(128, 256, 64, 4)
    assert "211 TFLOP/s" in report.summary() and "predicted" in report.summary()


def test_reuse_is_limited_by_the_cache_or_the_grid():
    assert 2 < analysed("h100", (16384,) * 3).tile_result.tile_reuse_factor < 10
    assert analysed("n300").tile_result.actual_hbm_bytes == (4 + 4 + 1) * 4096**2 * 2
    alone = analysed("tpu_v5e").tile_result
    assert alone.actual_hbm_bytes == alone.no_reuse_hbm_bytes == 65 * 4096**2 * 2


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 50257, 768), (1000, 333, 77), (8192, 28672, 8192)])
def test_bounds_are_ordered_and_the_recommended_tile_fits(sizes):
    for spec in (spec for spec in list_available_hardware() if Precision.BF16 in spec.compute.dense_tflops):
        report = PerformanceAnalyzer(spec).analyze_gemm(*sizes)
        tile, roofline = report.tile_result, report.roofline_result
        assert tile.ideal_hbm_bytes <= tile.actual_hbm_bytes <= tile.no_reuse_hbm_bytes
        assert 0 < roofline.attainable_tflops <= roofline.peak_tflops * (1 + 1e-9)
        assert not PerformanceAnalyzer(spec).analyze_gemm(*sizes, report.optimal_tile_config).tile_result.sram_overflow


def test_diagnostics():
    def kinds(report):
        return {(one.severity, one.category) for one in report.suggestions}

    assert kinds(analysed("h100", tile_m=512, tile_n=256)) == {("CRITICAL", "SRAM")}
    assert ("WARNING", "BANDWIDTH") in kinds(analysed("tpu_v5e"))
    assert ("WARNING", "TILING") in kinds(analysed("a100", (1408, 1280, 4096)))
    assert kinds(analysed("tpu_v5e", tile_m=1024, tile_n=1024)) == set()


def test_bad_input_raises_what_tilelens_raises():
    with pytest.raises(KeyError, match="h100"):
        get_hardware("h101")
    for attempt in (
        lambda: TileConfig(tile_m=0),
        lambda: analysed("h100", (4096, 1.5, 4096)),
        lambda: RooflineModel(get_hardware("a100"), Precision.FP8),
        lambda: RooflineModel(get_hardware("a100")).evaluate(1, 0),
    ):
        with pytest.raises(ValueError):
            attempt()


def test_a_script_for_tilelens_runs(tmp_path):
    (tmp_path / "script.py").write_text(
        "from tilelens import get_hardware, PerformanceAnalyzer\n"
        "from tilelens.core.roofline import RooflineModel\n"
        "from tilelens.viz import save_html_report\n"
        "report = PerformanceAnalyzer(get_hardware('v5p')).analyze_gemm(512, 512, 512)\n"
        "point = RooflineModel(get_hardware('a100')).evaluate(1e12, 1e10)\n"
        "save_html_report('out.html', [report.roofline_result, point], [report.tile_result], title='T')\n"
        "print(round(point.attainable_tflops, 1))\n"
    )
    run = subprocess.run([sys.executable, "-m", "corelane", "run", "script.py"], cwd=tmp_path, capture_output=True)
    assert (run.stdout, run.stderr) == (b"203.9\n", b"")
    assert "NVIDIA A100" in (tmp_path / "out.html").read_text()


def test_the_commands(capsys):
    status, out, _ = command(capsys, EXAMPLE)
    assert status == 0 and all(text in out for text in ("959 TFLOP/s", "211 TFLOP/s", "21.7x", "7.76 waves"))
    record = json.loads(command(capsys, f"{EXAMPLE} --json")[1])
    assert (record["version"], record["predicted"]["bound"], record["no_reuse"]["bound"]) == (1, "compute", "memory")
    results = json.loads(command(capsys, "compare --devices h100,tpu_v5e,tpu_v5p,a100 --json")[1])["results"]
    assert [round(one["no_reuse"]["tflops"]) for one in results] == [211, 52, 174, 128]
    assert "tpu_v5p" in command(capsys, "compare")[1] and "2,765 GB/s" in command(capsys, "list-hardware")[1]
    devices = {one["name"]: one for one in json.loads(command(capsys, "list-hardware --json")[1])["devices"]}
    assert devices["sunmmio"]["dram_bytes_per_second"] is None and devices["n150"]["sources"]["dram"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gemm --device h101", "unknown machine 'h101'"),
        ("compare --devices h100,nope", "unknown machine 'nope'"),
        ("compare --devices ,", "names no device"),
        ("gemm --tile-m 1024", "needs 288 KiB of SRAM"),
        ("gemm --tile-m 256 --tile-n 256", "256 KiB of accumulators"),
        ("compare --tile-k 512", "on a100, a tile of 128 x 128 x 512"),
        ("gemm --tile-k 0", "the tile's K must be"),
        ("gemm -M -3", "M must be"),
        ("gemm -p bf17", "Did you mean `bf16`"),
        ("gemm -d a100 -p fp8", "no known rate for fp8"),
        ("gemm -d sunmmio", "clock of sunmmio is unknown"),
        ("export-viz -o .", "cannot write"),
    ],
)
def test_a_command_that_cannot_be_done_exits_with_the_cause(capsys, line, cause):
    status, _, err = command(capsys, line)
    assert status == 1 and cause in err
