"""Programs written against a release keep working. `interface.json` lists what one offered."""

import importlib
import inspect
import json
import pkgutil

import coe_experiments
import pytest
from absl import flags

import bridge
from tests.conftest import ROOT

RELEASED = json.loads((ROOT / "tests" / "stored" / "v1" / "interface.json").read_text())


def parameters(function):
    """As in the file: "*" before one that is keyword-only, and "=" after one with a default."""
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def test_every_released_name_takes_its_released_arguments():
    for name, listed in RELEASED["names"].items():
        found = pkgutil.resolve_name(name)
        if listed is not None:
            old, new = listed.split(), parameters(found)
            positional = [parameter for parameter in old if not parameter.startswith("*")]
            assert new[: len(positional)] == positional and set(old) <= set(new), name
            assert all(parameter.endswith("=") for parameter in set(new) - set(old)), name


def test_the_bridges_names_are_the_same_objects():
    released = {name.split(".")[1] for name in RELEASED["names"] if name.startswith("bridge.")}
    assert len(released) == 9 and released <= set(bridge.__all__) & set(dir(bridge))
    assert all(getattr(bridge, name) is getattr(coe_experiments, name) for name in released)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_accepted(command):
    module = importlib.import_module(f"coe_experiments.{command}")
    accepted = {flag.name for flag in flags.FLAGS.get_key_flags_for_module(module)}
    assert set(RELEASED["flags"][command].split()) <= accepted
