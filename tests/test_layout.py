import ast
import configparser
import sys

import pytest

from tests.commands.shell import python
from tests.conftest import ROOT

PACKAGES = {"coe_jax": "coe_jax", "bridge": "bridge", "experiments": "coe_experiments"}


def imports(package):
    found = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found.add(node.module.split(".")[0])
    return found - sys.stdlib_module_names


def test_the_core_imports_only_the_jax_stack():
    assert imports("coe_jax") == {"coe_jax", "flax", "jax", "jaxtyping", "numpy", "optax"}


@pytest.mark.parametrize("package", ["bridge", "experiments"])
def test_nothing_imports_the_commands_by_name(package):
    assert not imports(package) & {"experiments", "coe_experiments", "benchmarks", "tests"}


def test_importing_changes_no_setting_and_loads_no_torch():
    code = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import coe_jax, bridge, experiments
coe_jax.BottleneckModule
print({k: jax.config.values[k] for k in before[0]} == before[0])
print(os.environ == before[1], "torch" in sys.modules)
"""
    assert python(code).split() == ["True", "True", "False"]


def test_setup_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {
        ".".join([installed, *path.parent.relative_to(ROOT / folder).parts])
        for folder, installed in PACKAGES.items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert set(setup["options"]["packages"].split()) == found
