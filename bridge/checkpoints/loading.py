"""Loads a checkpoint's weights into a module, whose first and last layers may have to change."""

import re

from torch import nn

from bridge.assumptions import assume
from bridge.checkpoints.weights import COMPUTED, State, Weights, listed


def replace_head(module: nn.Module, weights: Weights) -> bool:
    """Replaces a module's head by the file's, if that is one linear layer in another place.

    People put dropout before a new last layer, or drop the dropout that was there. It returns
    whether it replaced anything.
    """
    unplaced = weights.unplaced()
    layers = {name.rpartition(".")[0] for name in unplaced}
    layer = layers.pop() if len(layers) == 1 else None
    if (weight := unplaced.get(f"{layer}.weight")) is None or weight.ndim != 2:
        return False
    assert layer is not None
    numbered = re.fullmatch(r"(.+)\.(\d+)", layer)
    head, before = (numbered[1], int(numbered[2])) if numbered else (layer, 0)
    held = {name for name in module.state_dict() if name.startswith(f"{head}.")}
    if not held or held & set(weights.used()):
        return False
    linear = nn.Linear(weight.shape[1], len(weight), f"{layer}.bias" in unplaced)
    padded = nn.Sequential(*(nn.Dropout() for _ in range(before)), linear)
    module.set_submodule(head, padded if numbered else linear)
    if before:
        assume(
            f"What stands before {layer} in {weights.file.name} has no weights, and is taken to be "
            "dropout. If it is an activation, give a python: factory that builds your head."
        )
    return True


def _refit_layers(module: nn.Module, weights: State) -> None:
    """Gives a last layer the file's number of classes, and a first its number of colours."""
    for name, layer in module.named_modules():
        stored = weights.get(f"{name}.weight")
        if not isinstance(layer, nn.Linear | nn.Conv2d) or stored is None:
            continue
        shape = layer.weight.shape
        has_other_outputs = stored.shape[1:] == shape[1:] and len(stored) != shape[0]
        reads_colours = isinstance(layer, nn.Conv2d) and shape[1] == layer.in_channels == 3
        if has_other_outputs:
            setattr(layer, "out_features" if stored.ndim == 2 else "out_channels", len(stored))
            has_bias = f"{name}.bias" in weights
            layer.bias = nn.Parameter(stored.new_zeros(len(stored)).float()) if has_bias else None
        elif reads_colours and stored.shape[1:2] != shape[1:2] and stored.shape[2:] == shape[2:]:
            layer.in_channels = stored.shape[1]  # type: ignore[assignment]
        else:
            continue
        layer.weight = nn.Parameter(layer.weight.new_empty(stored.shape))


def load_weights(module: nn.Module, weights: Weights) -> list[str]:
    """Loads the weights into the module, and returns the names of the tensors that they lack.

    Those tensors are set to zero. It raises if a shape does not fit, or if more tensors are missing
    than present.
    """
    used = weights.used()
    _refit_layers(module, used)
    expected = module.state_dict(keep_vars=True)
    loaded = {id(expected[name]) for name in used if name in expected}  # tied ones have two names
    unloaded = [name for name, tensor in expected.items() if id(tensor) not in loaded]
    absent = [n for n in unloaded if expected[n].is_floating_point() and not COMPUTED.search(n)]
    problems = [
        f"{name} has shape {tuple(stored.shape)}, not {tuple(expected[name].shape)}"
        for name, stored in used.items()
        if stored.shape != expected[name].shape
    ]
    if len(absent) > len(used):
        problems = [f"{name} is missing" for name in absent]
    if problems:
        advice = "For a custom head, give a python: factory as the model."
        if re.search("pos|token", problems[0].partition(" ")[0]):
            advice = 'If it was trained at another size, name that, as in --preprocess="size=384".'
        raise ValueError(
            f"{weights.file.path} does not fit this architecture: {listed(problems)}. {advice}"
        )
    module.load_state_dict(used, strict=False)
    for name in absent:
        expected[name].data.zero_()  # random values would change the model's fingerprint
    return absent
