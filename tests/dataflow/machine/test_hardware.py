import re
import subprocess
import sys
import tomllib
from dataclasses import astuple
from pathlib import Path

import networkx as nx
import pytest

import corelane as cl
from corelane.dataflow.machine import catalogue
from corelane.dataflow.machine.catalogue import MACHINES, find_hardware
from corelane.dataflow.machine.mesh import find_mesh

STORED = Path(__file__).with_name("hardware_version_1.toml")
TEXT = STORED.read_text()


def written(tmp_path, content):
    path = tmp_path / "chip.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def test_a_stored_version_1_file_keeps_its_meaning():
    chip = find_hardware(STORED)
    assert (chip.name, chip.title, chip.grid, chip.hertz, chip.max_rings) == ("toy", "A toy chip", (2, 3), 2e9, 8)
    assert chip.memories == (("near", 65536), ("far", 1_000_000)) and chip.register_bytes is None
    rates = {"fp32": 64, "tf32": 128, "fp16": 256, "bf16": 256, "fp8": 512, "int8": 512, "int4": 1024}
    assert (chip.matrix, chip.passes, chip.vector) == (rates, 2, 8)
    assert (chip.dram_bytes, chip.dram_rate, chip.private_dram, chip.cache_bytes) == (2 * 10**9, 64, False, 3 << 19)
    assert (chip.topology, chip.link_rate, chip.packet_bytes) == ("dual_torus", 16, 1024)
    assert astuple(chip.timing) == (50, 5, 10, 2, 100, 4, 30, 7.5, 20, 3, 0.9, 0.8, 0.7)
    mesh = find_mesh(str(STORED))
    assert (mesh.fabric.place[1, 0], mesh.fabric.banks, mesh.fabric.size) == ((2, 1), ((0, 0), (2, 0)), (3, 4))


def shouting(text):
    text = re.sub(r"(?m)^\[?\w+\]?(?= =|$)", lambda found: found[0].upper(), text)
    return (
        text.replace("dual_torus", "Dual_Torus")
        .replace("unknown", "UNKNOWN")
        .replace("GHz", "ghz")
        .replace("KiB", "kib")
    )


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r")),
        *(shouting(TEXT), TEXT.replace(" KiB", "KiB"), TEXT.replace(" ", "\u00a0")),
        TEXT.replace("OP/s", "OPS").replace("16 B/cycle", "0.015625 KiB/cycle"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "case", "no space", "no-break space", "other units"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert vars(find_hardware(written(tmp_path, content))) == vars(find_hardware(STORED))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("bandwidth", "bandwith", ["`dram.bandwith`", "Did you mean `bandwidth`?"]),
        ("[network]", "[netwrok]", ["`[netwrok]`", "Did you mean `network`?"]),
        ("private = false", "hop = 3", ["`dram.hop`", "Did you mean `timing.hop`?"]),
        ("[2, 3]", "[0, 3]", ["`cores.grid` cannot be [0, 3]", "such as [8, 8]"]),
        ("[2, 3]", "[2, 4]", ["`network.core_columns` places 3", "at least 4"]),
        ("[3, 4]", "[3000, 4000]", ["`network.routers` cannot be"]),
        ("[2, 0]]", "[2, 9]]", ["`network.banks` has [2, 9]"]),
        ("[0, 2]", "[0, 3]", ["`network.core_rows` lies outside"]),
        ('"128 GB/s"', '"-128 GB/s"', ["`dram.bandwidth`", "positive"]),
        ('"128 GB/s"', '"128 Gb/s"', ["`dram.bandwidth`", "capital B"]),
        ('"128 GB/s"', '"1,280 GB/s"', ["`dram.bandwidth`", '"288 GB/s"']),
        ('"128 GB/s"', "128", ["`dram.bandwidth` cannot be 128", '"288 GB/s"']),
        ('"128 GB/s"', "128 GB/s", ["line 31", "in quotes"]),
        ('"64 KiB"', '"64 KB"', ["`memories.near`", "KiB"]),
        ('"dual_torus"', '"tours"', ["`network.topology`", "grid, dual_torus, crossbar"]),
        ("0.9", "1.9", ["`timing.link_efficiency`", "at most 1"]),
        ("hop = 5", "hop = nan", ["`timing.hop`"]),
        ("hop = 5", "hop = 5\nHOP = 6", ["`timing.hop` is given twice"]),
        ('"2 GHz"', '"unknown"', ["`cores.clock` is unknown"]),
        ("version = 1", "version = 2", ["`version` is 2", "Upgrade"]),
        ("version = 1", "", ["`version` is missing"]),
        ("grid = [2, 3]", "", ["`cores.grid` is missing"]),
        ('name = "toy"', 'base = "n15"', ["`base`", "Did you mean `n150`?"]),
        ('name = "toy"', 'base = "chip.toml"', ["`base`", "unknown machine"]),
        ('"128 GB/s"', '"1e-320 GB/s"', ["`dram.bandwidth`", "a machine could have"]),
        ('"2 GHz"', '"1e999 GHz"', ["`cores.clock`", "a machine could have"]),
        ('"128 GB/s"', f'"1{" " * 100_000}!"', ["`dram.bandwidth`"]),
        ("version = 1", f"version = {'9' * 5000}", ["too many digits"]),
        ("[2, 3]", f"[2, 0x{'f' * 9000}]", ["too many digits"]),
        ("[2, 3]", "[" * 2000 + "]" * 2000, ["nested too deeply"]),
        ("grid =", "grid" + ".a" * 50_000 + " =", ["nested too deeply"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_its_key_and_a_suggestion(tmp_path, old, new, words):
    assert old in TEXT
    with pytest.raises(cl.ArgumentError) as caught:
        find_mesh(written(tmp_path, TEXT.replace(old, new, 1)))
    assert [word for word in ["chip.toml", *words] if word not in str(caught.value)] == []
    assert len(str(caught.value)) < 1000


def test_a_file_changes_one_figure_of_its_base_and_is_read_again_when_edited(tmp_path):
    for rate in (576, 1152):
        chip = find_hardware(written(tmp_path, f'version = 1\nbase = "Wormhole"\n[dram]\nbandwidth = "{rate} GB/s"'))
        assert (chip.name, chip.dram_rate, chip.banks) == ("chip", rate, find_hardware("n150").banks)


def test_names_ignore_case_and_punctuation_and_unknown_ones_get_a_suggestion():
    assert find_hardware("NVIDIA-H100 SXM") is find_hardware("h100")
    with pytest.raises(cl.ArgumentError, match="Did you mean `wormhole`"):
        find_mesh("wormhol")
    with pytest.raises(cl.ArgumentError, match="no hardware file"):
        find_mesh("missing.toml")


@pytest.mark.parametrize("name", MACHINES)
def test_each_built_in_figure_has_a_source_and_each_machine_is_connected(name):
    document = tomllib.loads(Path(catalogue.__file__).with_name("hardware").joinpath(f"{name}.toml").read_text())
    for table in (table for table in document.values() if isinstance(table, dict)):
        assert "source" in table or set(table.values()) <= {"unknown", "crossbar"}
    mesh = find_mesh(name)
    assert nx.is_strongly_connected(mesh.graph)
    assert sum(kind == "core" for _, kind in mesh.graph.nodes(data="kind")) == mesh.hardware.cores


def test_the_two_tori_go_opposite_ways_and_turn_in_opposite_orders():
    fabric = find_mesh("n150").fabric
    assert [link[2] for link in fabric.route((1, 9), (2, 1), 0)] == [(1, 0), (1, 1), (2, 1)]
    assert [link[2] for link in fabric.route((2, 1), (1, 9), 1)] == [(1, 1), (1, 0), (1, 9)]
    assert len(fabric.route((1, 2), (1, 1), 0)) == 9


def test_cores_on_a_crossbar_form_any_grid_that_there_are_enough_for():
    assert [find_mesh("h100", grid).grid for grid in ((1, 132), (16, 16))] == [(1, 132), (11, 12)]


def test_the_generic_mesh_needs_no_heavy_import():
    code = "import sys, corelane.dataflow.machine.mesh as m; m.find_mesh('generic')\n"
    code += "print({'networkx', 'tomllib'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_wormholes_code_spreads_pages_over_all_the_banks_that_are_timed():
    from corelane.codegen.tensix.chips import CHIPS

    chip, hardware = CHIPS["wormhole"], find_hardware("n150")
    assert [(y, x) for x, y in chip.dram_banks] == list(hardware.banks)
    assert len(chip.bank_offsets) * chip.bank_bytes == hardware.dram_bytes
