"""docs/api.md lists exactly the names, settings, flags and variables that there are."""

import argparse
import dataclasses
import inspect
import re
from importlib import import_module

import pytest
from manual import ROOT, quoted

import corelane as cl
from corelane.cli import make_parser
from corelane.polyhedral.mapping.choices import Mapping
from corelane.runtime.targets.registry import TARGETS

SECTIONS = dict(re.findall(r"^## `?(.*?)`?\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S))
MODULES = ["corelane", "corelane.math", "corelane.tile", "corelane.tile.language", "corelane.ops", "corelane.pytorch"]
MODULES += ["corelane.distributed", "corelane.compat"]


def rows(text):
    """The cells of the tables' bodies."""
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")][2:]


def listed(section):
    """Each name in the last column of a section's table, or in its plain list, with its members."""
    text = SECTIONS[section]
    text = re.sub(r"\[(`\w+`)\]\(.*?\)", r"\1", " ".join(row[-1] for row in rows(text)) or text)
    return {name: quoted(members) for name, members in re.findall(r"`(\w+)`(?:\s\((.*?)\))?", text, re.S)}


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_names(name):
    module, names = import_module(name), listed(name)
    inherited = listed("corelane.tile.language") if name == "corelane.tile" else {}
    assert {*names, *inherited} == set(module.__all__)
    for owner, members in names.items():
        value = getattr(module, owner)
        assert set(members) <= {*dir(value), *getattr(value, "__annotations__", ())}, owner


def test_every_module_on_the_page_is_compared():
    assert [section for section in SECTIONS if section.startswith("corelane")] == MODULES


@pytest.mark.parametrize(
    ("module", "pages"),
    [("corelane.math", ["language.md"]), ("corelane.tile.language", ["tile.md", "sunmmio.md", "formats.md"])],
)
def test_the_languages_names_are_described(module, pages):
    prose = "".join((ROOT / "docs" / page).read_text() for page in pages)
    assert set(import_module(module).__all__) - set(re.findall(r"\w+", " ".join(quoted(prose)))) == set()


def test_the_settings():
    names = listed("Settings")
    assert set(names) == {"target", "mesh", "check", "grid", "out_idx", "placements", "mapping", *TARGETS.options()}
    assert set(names["mapping"]) == {field.name for field in dataclasses.fields(Mapping)}


def test_the_autotuners_keywords():
    table = (ROOT / "docs/tuning.md").read_text()
    assert {name for row in rows(table) for name in quoted(row[0])} == set(inspect.signature(cl.autotune).parameters)


def flags_in(text):
    return {word for span in quoted(text) for word in span.split() if word.startswith("-")}


def test_the_commands_and_their_flags():
    text = SECTIONS["Commands"]
    product = flags_in(re.search(r"^A product.*?\n\n", text, re.M | re.S)[0])
    promised = {
        quoted(command)[0].split()[1]: flags_in(flags) | (product if "a product" in flags else set())
        for command, flags, _ in rows(text)
    }
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    assert promised == {name: set(p._option_string_actions) - {"-h", "--help"} for name, p in commands.choices.items()}


def test_the_environment_variables():
    folders = ("corelane", "codegen", "dataflow", "polyhedral", "runtime")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    variable = re.compile(r"\bCORELANE_\w+")
    assert set(variable.findall(SECTIONS["Environment"])) == set(variable.findall(source))
