"""Splits a torch classifier into its features and a head that is affine in them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bridge.assumptions import assume
from bridge.checkpoints.weights import listed
from bridge.models.affine import find_affine_head
from bridge.models.catalog import build, class_aliases
from bridge.models.execution import make_lenient, ordinary, place, random_state
from bridge.models.hardware import device
from bridge.models.heads import LastLayer, find_linear_head
from bridge.models.inputs import YOURS, ModelInputs, Preprocess
from bridge.models.names import ModelChoice, label_position
from bridge.models.outputs import by_key, candidate_outputs
from bridge.models.recipes import COMMON
from bridge.photos.preprocessing import Preprocessing
from bridge.protocols import Account

_REPEATS, _REPEATS_IF_DRAWING = 2, 20


def two_class(logits: Tensor) -> Tensor:
    """Returns one score per class: a single logit z becomes −z for class 0 and z for class 1."""
    return torch.cat([-logits, logits], dim=1) if logits.shape[1] == 1 else logits


def _with_inputs(account: Account, inputs: ModelInputs, preprocessing: Preprocessing) -> Account:
    """Returns the account with what the preprocessing does, and other recipes to try, filled in."""
    return dataclasses.replace(
        account,
        preprocessing=f"{inputs.source} ({inputs.recipe or preprocessing.function})",
        is_users_function=inputs.source == YOURS,
        is_blind_guess=inputs.is_blind_guess,
        recipes=list(COMMON) if inputs.is_assumed else [],
    )


class SplitModel:
    """A private copy of a model whose output has been checked to be A·f + b.

    It takes inputs as `Preprocessing` gives them. `photos` are a few of the user's, to try it on.
    """

    @ordinary(False)
    def __init__(
        self,
        model: Any,
        checkpoint: str | None = None,
        preprocess: Preprocess | None = None,
        choice: ModelChoice = ModelChoice(),  # noqa: B008
        photos: Sequence[Image.Image] = (),
    ):
        built = build(model, checkpoint, preprocess, choice, photos)
        assert built.inputs is not None
        self.module, self.inputs, self._absent = built.module, built.inputs, built.absent
        self.original, self.part, self.device = built.original, choice.weights, device()
        place(self.module, self.device)
        self.module.register_forward_pre_hook(self._to_own_layout, prepend=True)
        self._use(Preprocessing(self.inputs.function, self.inputs.source == YOURS, photos))
        if self.inputs.source == YOURS:
            self._give_grey_if_needed(photos)
        self.account = _with_inputs(built.account, self.inputs, self.preprocessing)
        try:
            self.head, self._sample_features, link = self._examine(choice.logits)
        except ValueError:
            make_lenient(self.module)
            self.head, self._sample_features, link = self._examine(choice.logits)
        count, self.account.link = len(self.head.weight), link or "none"
        self.aliases, self.rows = class_aliases(built.labels, max(count, 2)), slice(None)
        self.multi_label = count > 1 and (link == "sigmoid" or built.multi_label)
        if choice.label is not None:
            self._choose_label(label_position(choice.label, self.aliases[:count]))
        self._layout = self._fastest_layout()
        if self._absent:
            self.account.left_out["not in the file, and without effect"] = self._absent
            assume(f"The checkpoint lacks {listed(self._absent)}, which change no answer.")

    def _use(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.sample = torch.from_numpy(preprocessing.sample).to(self.device)

    def _to_own_layout(self, _: Any, given: tuple[Tensor]) -> Tensor:
        """Lays a batch out as the preprocessing function does, which is what the model expects."""
        batch = self.preprocessing.function.in_own_layout(given[0])
        return batch if batch is given[0] else batch.contiguous()

    def _runs(self) -> bool:
        """Says whether the model takes the sample."""
        with contextlib.suppress(Exception):
            self.module(self.sample.clone())
            return True
        return False

    def _give_grey_if_needed(self, photos: Sequence[Image.Image]) -> None:
        """Gives the user's function greyscale pictures, if the model runs only on those.

        A transform that was written for greyscale files has no step that makes them grey.
        """
        coloured = self.preprocessing
        if coloured.function.mode == "RGB" and not self._runs():
            with contextlib.suppress(ValueError):
                self._use(Preprocessing(self.inputs.function, True, photos, grey=True))
                if not self._runs():
                    self._use(coloured)

    def _choose_label(self, row: int) -> None:
        """Keeps one label of a multi-label model, which makes it a model with a single logit."""
        name = (self.aliases[row] or [f"label {row}"])[0]
        self.aliases, self.rows = [[f"no {name}"], [name]], slice(row, row + 1)
        self.multi_label, self.account.label_row = False, row

    def _scores(self, batch: Tensor) -> Tensor:
        """Runs the model, and returns the output that holds its class scores."""
        return by_key(self.module(batch))[self.output_key]

    def _check_absent(self) -> None:
        """Raises if the output depends on a tensor that the checkpoint lacks.

        It fills those tensors with NaN, and looks whether that reaches the output.
        """
        state = self.module.state_dict()
        for name in self._absent:
            state[name].fill_(torch.nan)
        outputs = by_key(self.module(self.sample.clone())) if self._absent else {}
        for name in self._absent:
            state[name].zero_()
        if not all(output.isfinite().all() for output in outputs.values()):
            raise ValueError(
                f"The model needs weights that are missing from the checkpoint, which does not fit "
                f"it: {listed(self._absent)}. Is it of another architecture, or only a part of one?"
            )

    def _check_repeatable(self) -> None:
        """Raises if the model's output varies between runs on the same photos.

        A model may draw random numbers that seldom matter, or never do, so one that draws any is
        run more often.
        """
        state = random_state(self.device)
        first = by_key(self.module(self.sample.clone()))
        draws = not torch.equal(state, random_state(self.device))
        for _ in range(_REPEATS_IF_DRAWING if draws else _REPEATS):
            for key, again in by_key(self.module(self.sample.clone())).items():
                if again.numel() and (again - first[key]).abs().max() > 1e-5 * again.abs().max():
                    raise ValueError(
                        "The model's output for one photo is random, even in evaluation mode. "
                        "Look for dropout or noise that stays on, such as F.dropout without "
                        "training=self.training."
                    )

    def _head_of(self, key: str) -> LastLayer | None:
        """Selects one output as the class scores, and returns its head, or `None` without one."""
        self.output_key = key
        given = self.module, self._scores, self.sample
        return find_linear_head(*given) or find_affine_head(*given)

    def _find_head(self, wanted: str | None) -> LastLayer:
        """Finds the one output that comes from a head, selects it, and returns that head.

        It raises if there is no such output, or if several could be the class scores.
        """
        shapes = candidate_outputs(self.module, self.sample, wanted)
        heads = {key: head for key in shapes if (head := self._head_of(key))}
        if not heads:
            raise ValueError(
                "The model's output must be affine in some features, before any softmax or "
                "sigmoid, and is not. Return the logits, from a model that is not quantised."
            )
        self.output_key = next(iter(heads))
        rivals = [key for key in shapes if key in heads or shapes[key] == shapes[self.output_key]]
        if len(rivals) > 1:
            raise ValueError(
                f"The model's outputs {', '.join(rivals)} could each be its class scores. Say "
                "which one is, with --logits=KEY, or logits=KEY in Python."
            )
        if len(shapes) > 1:
            assume(
                f"Output {self.output_key} is taken as the class scores: of the model's outputs "
                f"{', '.join(shapes)}, it alone comes from a last layer. --logits chooses another."
            )
        return heads[self.output_key]

    def _examine(self, wanted: str | None) -> tuple[LastLayer, Tensor, str | None]:
        """Checks the model on the sample photos, and finds its head.

        It returns the head, the sample's features, and the link from the logits to the model's
        scores.
        """
        try:
            self._check_absent()
            self._check_repeatable()
            head = self._find_head(wanted)
            features, scores = head.read(self._scores, self.sample.clone())
            alone, its_scores = head.read(self._scores, self.sample[:1].clone())
        except Exception as error:
            if isinstance(error, ValueError) and "The model" in str(error):
                raise
            shape = tuple(self.preprocessing.function.in_own_layout(self.sample).shape[1:])
            raise ValueError(
                f"The model fails on one or two images of shape {shape} "
                f"({type(error).__name__}: {error}). It must take a batch of any size as its only "
                "argument. If it expects another shape, pass its own preprocessing along with it."
            ) from error
        if (alone[0] - features[0]).abs().max() > 0.05 * features.abs().max():
            raise ValueError(
                "The model's output for a photo depends on the rest of its batch, even in "
                "evaluation mode. Look for batch statistics that stay on, such as a batch norm "
                "with track_running_stats=False."
            )
        if not head.link(alone, its_scores):
            raise ValueError("The model's output for a batch of one photo is not A·f + b.")
        return head, features, head.link(features, scores)

    def _fastest_layout(self) -> torch.memory_format:
        """Returns the memory format in which to give the model its batches.

        A CPU convolves a sixth faster with the channels last, if the model's code allows it.
        """
        if self.device.type == "cpu":
            with contextlib.suppress(Exception):
                sample = self.sample.clone(memory_format=torch.channels_last)
                features, _ = self.head.read(self._scores, sample)
                if (features - self._sample_features).abs().max() <= 1e-4 * features.abs().max():
                    return torch.channels_last
        return torch.contiguous_format

    def head_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns A and b as NumPy arrays; only the chosen label's row, if one was chosen."""
        return self.head.weight[self.rows].numpy(), self.head.bias[self.rows].numpy()

    def read(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features and the model's scores, unchecked, in the caller's gradient mode."""
        batch = batch.to(self.device, torch.float32).clone(memory_format=self._layout)
        return self.head.read(self._scores, batch)

    @ordinary(False)
    def features(self, batch: Tensor) -> Tensor:
        """Returns the head's inputs for preprocessed images, checked against the model's output."""
        try:
            features, scores = self.read(batch)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"The model fails on a batch of {tuple(batch.shape)}: {error}"
            ) from error
        self.check(features, scores)
        return features

    def check(self, features: Tensor, scores: Tensor) -> None:
        """Raises unless the head turns these features into these scores."""
        if not self.head.link(features, scores):
            raise ValueError("On these images the model's output is not finite, or not A·f + b.")

    def logits_of(self, features: Tensor) -> Tensor:
        """Applies the head to features, and returns one logit per class."""
        return two_class(self.head.logits(features)[:, self.rows])

    @ordinary(False)
    def logits(self, batch: Tensor) -> Tensor:
        """Returns one logit per class for preprocessed images."""
        return self.logits_of(self.features(batch))
