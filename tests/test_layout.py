import ast
import configparser
import importlib
import sys
from collections import Counter

import pytest
from coe_experiments import cli

from tests.commands.shell import python
from tests.conftest import ROOT

PACKAGES = {"coe_jax": "coe_jax", "bridge": "bridge", "experiments": "coe_experiments"}


# Within a package, each of these imports only those before it. Any other module comes last.
ORDER = {
    "coe_jax": "files arrays composing chunks bottleneck chain audit rivals",
    "bridge": "errors progress assumptions photos protocols checkpoints models encoders relevance "
    "torch_classifier jax_classifier classifiers extraction",
    "experiments": "presets workdir inputs language cues pipelines evaluation reports running "
    "options launching samples",
    "experiments/language": "errors vectors atoms boxes facts patches protocols backend story "
    "template text_models entailment grounding vocabulary local endpoint",
    "experiments/language/endpoint": "settings prompts connection client steps backend",
    "experiments/pipelines": "display hosts arguments requests model concepts intake audit cause "
    "chain explanation explaining explaining_outputs upgrade folder resolving",
}


def imported_by(path):
    """Every module or name that a file imports, inside functions too, in absolute form."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, [*package, node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports(package):
    found = {name for path in (ROOT / package).rglob("*.py") for name in imported_by(path)}
    return {name.split(".")[0] for name in found} - sys.stdlib_module_names


def test_the_core_imports_only_array_libraries():
    assert imports("coe_jax") == {
        "coe_jax",
        "flax",
        "jax",
        "jaxtyping",
        "numpy",
        "optax",
        "scipy",
        "skimage",
    }


def test_experiments_takes_only_what_the_core_exports():
    for path in (ROOT / "experiments").rglob("*.py"):
        for name in imported_by(path):
            if name.startswith("coe_jax."):
                module, _, member = name.rpartition(".")
                assert member in importlib.import_module(module).__all__, f"{path} imports {name}"


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_bridge_imports_torch():
    assert not imports("experiments") & {"torch", "torchvision", "timm", "zennit", "open_clip"}


def test_the_top_of_experiments_is_its_commands():
    files = {path.stem for path in (ROOT / "experiments").glob("*.py")}
    assert files == {*cli.COMMANDS, "cli", "__init__"}


def test_no_package_imports_one_above_it():
    assert not imports("bridge") & {"experiments", "coe_experiments", "benchmarks", "tests"}
    assert not imports("experiments") & {"coe_experiments", "benchmarks", "tests"}


@pytest.mark.parametrize("package", ORDER)
def test_folders_import_only_those_before_them(package):
    order, prefix = ORDER[package].split(), package.replace("/", ".") + "."
    folders = {path.parent.name for path in (ROOT / package).glob("*/__init__.py")}
    assert folders <= set(order)
    for path in (ROOT / package).rglob("*.py"):
        own = path.relative_to(ROOT / package).with_suffix("").parts[0]
        if own in order:
            allowed = order[: order.index(own) + 1]
            for name in imported_by(path):
                part = name.removeprefix(prefix).split(".")[0]
                assert not name.startswith(prefix) or part in allowed, f"{path} imports {name}"


def test_no_pipeline_holds_the_work_folder():
    holders = {
        path.name
        for path in (ROOT / "experiments" / "pipelines").rglob("*.py")
        if "experiments.pipelines.folder.WorkFolder" in imported_by(path)
    }
    assert holders == {"resolving.py"}


def test_importing_changes_no_setting_and_loads_no_torch():
    code = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import coe_jax, bridge, coe_experiments
coe_jax.BottleneckModule, coe_experiments.Run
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
