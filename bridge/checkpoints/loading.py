"""Loads a checkpoint's weights into a module."""

from torch import nn

from bridge.checkpoints.weights import COMPUTED, State, Weights, listed


def _refit_layers(module: nn.Module, weights: State) -> None:
    """Gives a last layer the file's number of classes, and a first its number of colours."""
    for name, layer in list(module.named_modules()):
        stored, biased = weights.get(f"{name}.weight"), f"{name}.bias" in weights
        if type(layer) not in (nn.Linear, nn.Conv2d) or stored is None:
            continue
        current = layer.get_parameter("weight")
        if stored.ndim != current.ndim or stored.shape == current.shape:
            continue
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, nn.Linear(layer.in_features, len(stored), biased))
        elif layer.kernel_size == (1, 1):
            module.set_submodule(name, nn.Conv2d(current.shape[1], len(stored), 1, bias=biased))
        elif layer.in_channels == 3 and layer.groups == 1:
            layer.in_channels = stored.shape[1]
            layer.weight = nn.Parameter(
                current.new_empty(len(current), stored.shape[1], *current.shape[2:])
            )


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
        raise ValueError(
            f"{weights.file.path} does not fit this architecture: {listed(problems)}. For a custom "
            "head, give a python: factory as the model."
        )
    module.load_state_dict(used, strict=False)
    for name in absent:
        expected[name].data.zero_()  # random values would change the model's fingerprint
    return absent
