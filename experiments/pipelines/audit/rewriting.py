"""A checkpoint of the user's architecture with another head. Importing this imports torch."""

import copy
import io
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from bridge.models.classifier import Classifier
from bridge.models.execution import ordinary
from bridge.models.heads import Head
from bridge.models.outputs import by_key

from ...workdir.owner import new_file

State = dict[str, torch.Tensor]


def _move(state: State, head: Head, wanted: Head) -> None:
    widths = [source.width for source in head.sources]
    changes = (wanted.weight - head.weight)[:, : sum(widths)].split(widths, dim=1)
    shift = wanted.bias - head.bias
    for (_, names, scale), change in zip(head.sources, changes, strict=True):
        if names:
            own, step = state[names[0]], change / scale[:, None]
            own += (step if len(own) == len(step) else step.T).reshape(own.shape)
        if len(names) > 1:
            state[names[1]] += shift / scale
            shift = 0 * shift


@ordinary(False)
def state_with_head(model: Classifier, weight: np.ndarray, bias: np.ndarray) -> State:
    """The model's state dict on the CPU, checked to have these as its `head_arrays`."""
    state = {k: v.cpu().contiguous().clone() for k, v in model.module.state_dict().items()}
    wanted = copy.copy(model.head)
    wanted.weight, wanted.bias = wanted.weight.clone(), wanted.bias.clone()
    wanted.weight[model.rows], wanted.bias[model.rows] = torch.tensor(weight), torch.tensor(bias)
    _move(state, model.head, wanted)
    sample, placed = (
        model.sample.to(model.device),
        {k: v.to(model.device) for k, v in state.items()},
    )
    output = torch.func.functional_call(model.module, placed, sample.clone(), tie_weights=False)
    if not wanted.link(model.features(sample), by_key(output)[model.output_key]):
        raise ValueError(
            "This model's head is computed from its weights in a way that cannot be undone, "
            "so no repaired checkpoint can be written. Make it one nn.Linear first."
        )
    return state


def write_weights(path: str, state: State) -> None:
    """As safetensors if the name ends so, and otherwise as `torch.save` writes a state dict."""
    with new_file(path) as file:
        if Path(path).suffix.lower() == ".safetensors":
            file.write(safetensors.torch.save(state, {"format": "pt"}))
        else:
            content = io.BytesIO()  # torch would turn a full disk into an error of its own
            torch.save(state, content)
            file.write(content.getbuffer())
