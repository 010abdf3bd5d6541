"""Writes a checkpoint of the user's architecture with another head."""

import copy

import numpy as np
import torch

from bridge.checkpoints.files import CheckpointFile, state_bytes
from bridge.checkpoints.weights import Weights
from bridge.models.execution import ordinary
from bridge.models.heads import LastLayer
from bridge.models.outputs import by_key
from bridge.models.split import SplitModel

State = dict[str, torch.Tensor]


def _rewrite_head(state: State, head: LastLayer, wanted: LastLayer) -> None:
    """Changes the tensors behind `head` in the state dict, in place, so that they give `wanted`."""
    widths = [source.width for source in head.sources]
    changes = (wanted.weight - head.weight)[:, : sum(widths)].split(widths, dim=1)
    shift = wanted.bias - head.bias
    for (_, names, scale), change in zip(head.sources, changes, strict=True):
        if names:
            weight, step = state[names[0]], change / scale[:, None]
            weight += (step if len(weight) == len(step) else step.T).reshape(weight.shape)
        if len(names) > 1:
            state[names[1]] += shift / scale
            shift = 0 * shift  # only the first bias takes the change


@ordinary(False)
def state_with_head(model: SplitModel, weight: np.ndarray, bias: np.ndarray) -> State:
    """Returns a copy of the model's state dict, on the CPU, with this weight and bias as its head.

    It runs the model with that state, and raises unless the output is that of the new head.
    """
    state = {k: v.cpu().contiguous().clone() for k, v in model.module.state_dict().items()}
    wanted = copy.copy(model.head)
    wanted.weight, wanted.bias = wanted.weight.clone(), wanted.bias.clone()
    wanted.weight[model.rows], wanted.bias[model.rows] = torch.tensor(weight), torch.tensor(bias)
    _rewrite_head(state, model.head, wanted)
    sample = model.sample
    placed = {k: v.to(model.device) for k, v in state.items()}
    output = torch.func.functional_call(model.module, placed, sample.clone(), tie_weights=False)
    if not wanted.link(model.features(sample), by_key(output)[model.output_key]):
        raise ValueError(
            "This model's head is computed from its weights in a way that cannot be undone, "
            "so no repaired checkpoint can be written. Make it one nn.Linear first."
        )
    return state


def checkpoint_with_head(
    model: SplitModel, weight: np.ndarray, bias: np.ndarray, suffix: str
) -> bytes:
    """Returns the bytes of a checkpoint of the model with this weight and bias as its head.

    It has the layout and names of the model's own file if there is one, and is otherwise a plain
    state dict.
    """
    old, new = model.module.state_dict(), state_with_head(model, weight, bias)
    if model.original is None:
        return state_bytes(new, suffix)
    changed = {name: value for name, value in new.items() if not value.equal(old[name].cpu())}
    return Weights(CheckpointFile(model.original), old, model.part).rewritten(changed, suffix)


def linear_layer(weight: np.ndarray, bias: np.ndarray) -> torch.nn.Linear:
    """Returns an `nn.Linear` with this weight and bias."""
    layer = torch.nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


def timm_with_head(name: str, weight: np.ndarray, bias: np.ndarray) -> torch.nn.Module:
    """Returns a pretrained timm model with this weight and bias as its last layer."""
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=len(weight))
    model.get_classifier().load_state_dict(linear_layer(weight, bias).state_dict())
    return model
