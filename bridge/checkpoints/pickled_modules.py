"""Compares a model's layers with those of a module that a checkpoint holds whole."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from bridge.checkpoints.files import entries
from bridge.checkpoints.weights import Weights

# A layer's attributes that change what it computes, and show in no weight.
_SETTINGS = """
stride padding dilation padding_mode kernel_size ceil_mode output_size eps negative_slope
approximate num_groups num_heads num_attention_heads global_pool transform_input
""".split()  # noqa: SIM905
_ABSENT = "no layer"


def _does_nothing(kind: str) -> bool:
    """Says whether a class of layer hands its input on unchanged in evaluation mode."""
    return kind in (_ABSENT, "Identity", "StochasticDepth") or "Drop" in kind


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str | tuple)


def _differences(ours: nn.Module | None, theirs: Any, name: str) -> Iterator[str]:
    """Describes how a module differs from a pickled one. Either may be `None`."""
    our_kind = _ABSENT if ours is None else type(ours).__name__
    their_kind = _ABSENT if theirs is None else type(theirs).__name__
    our_parts, their_parts = (
        ours._modules if ours is not None else {},
        (theirs or {}).get("_modules", {}),
    )
    if _does_nothing(our_kind) and _does_nothing(their_kind):
        return
    # Libraries rename their containers between releases, and a wrapper has names of its own.
    if our_parts and their_parts:
        if our_parts.keys() & their_parts.keys():
            for part in our_parts | their_parts:
                path = f"{name}.{part}".lstrip(".")
                yield from _differences(our_parts.get(part), their_parts.get(part), path)
    elif our_kind != their_kind and not _have_weights(ours, theirs):
        yield f"{name} is {their_kind} there, and {our_kind} here"
    for key in _SETTINGS if ours is not None and theirs is not None else ():
        here, there = vars(ours).get(key), theirs.get(key)
        if _is_setting(here) and _is_setting(there) and here != there:
            yield f"{name or 'the model'} has {key}={there} there, and {here} here"


def _have_weights(ours: nn.Module | None, theirs: Any) -> bool:
    """Says whether a layer has weights, whose names and shapes have been accounted for already."""
    is_ours_weighted = ours is not None and bool(ours.state_dict())
    is_theirs_weighted = any(hasattr(item, "shape") for _, _, item in entries(theirs or {}))
    return (is_ours_weighted or ours is None) and (is_theirs_weighted or theirs is None)


def _pickled(weights: Weights) -> Mapping | None:
    """Returns the pickled module whose tensors were used, if they came from one."""
    tree, root = weights.file.tree, weights.copy.root
    places = {"": tree} | {f"{holder}{key}.": item for holder, key, item in entries(tree)}
    for place, item in places.items():
        if isinstance(item, Mapping) and "_modules" in item and f"{root}.".startswith(place):
            for part in filter(None, root[len(place) :].split(".")):
                item = item["_modules"][part]
            return item
    return None


def check_same_layers(module: nn.Module, weights: Weights) -> None:
    """Raises if the checkpoint holds a whole module whose layers differ from this one's."""
    pickled = _pickled(weights)
    if pickled is not None and (difference := next(_differences(module, pickled, ""), None)):
        raise ValueError(
            f"{weights.file.path} holds a whole model, which is not this architecture: "
            f"{difference}. Give a python: factory that builds it as it was trained."
        )
