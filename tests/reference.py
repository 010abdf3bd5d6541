"""docs/api.md, from the docstrings. `python -m tests.reference` rewrites it."""

import functools
import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
OPENING = """# Reference

Made from the docstrings. The [glossary](glossary.md) has the terms and symbols, and
`coe COMMAND --help` the flags.
"""
NOT_FOR_USERS = {"Atlas.stored", "Atlas.patch_source"}  # the pages call these


def signature(name, value):
    """Without annotations, which the docstrings put in words."""
    if isinstance(value, property | functools.cached_property):
        return name
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return name
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    is_result = inspect.isclass(value) and "Args:" not in value.__doc__
    return name if is_result else f"{name}{inspect.Signature(bare)}"


def prose(value):
    text = inspect.getdoc(value).split("\n>>>")[0].strip()
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(Returns|Raises):\n +", r"\1: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}", "", text, flags=re.MULTILINE)


def entries(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield f"### `{name}`\n\n{prose(value)}"
            continue
        yield f"### `{signature(name, value)}`\n\n{prose(value)}"
        for member in vars(value) if inspect.isclass(value) else ():
            own = getattr(value, member)
            is_code = callable(own) or isinstance(own, property | functools.cached_property)
            is_public = not member.startswith("_") and f"{name}.{member}" not in NOT_FOR_USERS
            if is_public and is_code and own.__doc__:
                yield f"#### `{signature(f'{name}.{member}', own)}`\n\n{prose(own)}"


def text():
    parts = [OPENING.strip()]
    for package in ("coe_experiments", "bridge", "coe_jax"):
        parts += [f"## {package}", *entries(package)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
