"""Holds a module that has been built, with what came with it, and loads a checkpoint into it."""

import dataclasses
from typing import NamedTuple

from torch import nn

from bridge.checkpoints.files import CheckpointFile
from bridge.checkpoints.loading import load_weights, replace_head
from bridge.checkpoints.pickled_modules import check_same_layers
from bridge.checkpoints.records import recorded_classes
from bridge.checkpoints.weights import Weights
from bridge.models.inputs import ModelInputs
from bridge.models.names import ModelChoice
from bridge.protocols import Account


class Blueprint(NamedTuple):
    """What a model is to be built from, besides its name."""

    file: CheckpointFile | None
    choice: ModelChoice
    size: tuple[int, ...] | None  # the inputs' height and width, where they may not be its own


@dataclasses.dataclass
class Built:
    """A module that has been built, with its preprocessing, class names and source of weights."""

    module: nn.Module
    inputs: ModelInputs | None = None
    labels: list[str] | None = None
    multi_label: bool = False
    original: str | None = None  # the file that its weights came from, if that is at hand
    absent: list[str] = dataclasses.field(default_factory=list)  # tensors that the file lacks
    account: Account = dataclasses.field(default_factory=Account)

    def account_for(self, weights: Weights, translated: list[str]) -> None:
        """Records which of a checkpoint's tensors were used and left out, and its class names.

        `translated` are the tensors that a library has found a place for under other names.
        """
        left_out = weights.left_out(translated)
        weights.state_assumptions(left_out)
        self.original, self.labels = weights.file.path, recorded_classes(weights.file)
        where = f" under {weights.copy.root!r}" if weights.copy.root else ""
        count = len(weights.copy.names) + len(translated)
        self.account = Account(
            weights=f"{count} tensors{where} in {weights.file.name}",
            left_out=left_out,
            is_nested=any(stored.holder for stored in weights.file.tensors.values()),
            variants=[{"weights": part} for part in weights.other_parts],
        )

    def loaded(self, blueprint: Blueprint, is_stock: bool = False) -> "Built":
        """Loads the checkpoint, if there is one, into the module.

        Args:
            is_stock: Whether the module is a library's, whose head the user may have replaced.
        """
        if (file := blueprint.file) is None:
            return self
        weights = Weights(file, self.module.float().state_dict(), blueprint.choice.weights)
        if is_stock and replace_head(self.module, weights):
            weights = Weights(file, self.module.state_dict(), blueprint.choice.weights)
        self.absent = load_weights(self.module, weights)
        self.account_for(weights, [])
        check_same_layers(self.module, weights)
        return self
