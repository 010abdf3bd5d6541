"""A program that follows the released manual keeps working. `manual.json` lists what that shows."""

import importlib
import inspect
import json
import pkgutil
import re

import pytest
from absl import flags
from coe_experiments.cli import COMMANDS

from tests.conftest import ROOT

# Each has its upgrade step in the changelog.
REMOVED = {"coe_jax.bootstrap": ("preset", "solver", "steps", "concepts_per_class")}


@pytest.fixture(params=["v2", "v3"])
def manual(request):
    return json.loads(
        (ROOT / "tests" / "stored" / request.param / "manual.json").read_text("utf-8")
    )


def test_every_name_takes_the_arguments_that_were_shown(manual):
    for name, shown in manual["names"].items():
        found = pkgutil.resolve_name(name)
        if shown is None:
            continue
        old = re.findall(r"(?:^\(|, )(\*|[a-z_]\w*(?=[,)=]))(=?)", shown)
        positional = [own for own, _ in old[: [*old, ("*", "")].index(("*", ""))]]
        new = {
            key: own for key, own in inspect.signature(found).parameters.items() if key != "self"
        }
        assert list(new)[: len(positional)] == positional, name
        assert {own for own, _ in old} - {"*", *REMOVED.get(name, ())} <= set(new), name
        required = {
            key for key, own in new.items() if own.default is own.empty and "*" not in str(own)
        }
        assert required <= {own for own, default in old if not default}, name


def accepted(command):
    module = importlib.import_module(f"coe_experiments.{command}")
    names = {flag.name for flag in flags.FLAGS.get_key_flags_for_module(module)}
    return {*names, *(f"no{name}" for name in names), "flagfile", "help", "verbosity"}


def test_a_command_takes_the_flags_that_it_was_shown_with(manual):
    for command, shown in manual["commands"].items():
        assert set(shown.split()) <= accepted(command), command


def test_some_command_takes_every_other_flag(manual):
    assert set(manual["flags"].split()) <= set().union(*map(accepted, COMMANDS))
