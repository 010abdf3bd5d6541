"""Decides which of a file's tensors are the model, and why each of the others may be left out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from bridge.assumptions import assume
from bridge.checkpoints.files import CheckpointFile, StoredTensor, entries
from bridge.checkpoints.matching import Copy, find_copies

State = Mapping[str, torch.Tensor]

_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged?)($|[._])", re.IGNORECASE)
_ADAPTER = re.compile(r"lora|adapter|modules_to_save|ia3_|hada_|lokr_|oft_", re.IGNORECASE)
_FOR_TRAINING = re.compile(
    r"(^|[._])(aux(iliary)?_?(\d|logits|head|classifier|fc|\.)|criteri|loss|optim|metrics?\."
    r"|n_averaged|initted$|steps?$|mask_token|total_(ops|params)|(class|pos)_weight)",
    re.IGNORECASE,
)
# Buffers that a model computes for itself, and that its releases store or do not.
COMPUTED = re.compile(r"(num_batches_tracked|position_ids|relative_position_index|attn_mask)$")
_PLAIN_WRAPPER = re.compile(r"_\w+|module")
_TOP = "."
_ANOTHER_COPY, _BOOKKEEPING = "another copy of the weights", "the state of the training run"
_ALIAS = "a second name for a tensor that is used"


def listed(names: Iterable[str]) -> str:
    """Joins the first three names for a message, and says how many more there are."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _unpruned(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Merges each pruned weight, stored as its original and a mask, into one tensor."""
    merged = dict(tensors)
    for name in (name.removesuffix("_orig") for name in tensors if name.endswith("_orig")):
        if f"{name}_mask" in merged:
            original, mask = merged.pop(f"{name}_orig"), merged.pop(f"{name}_mask")
            merged[name] = original._replace(tensor=original.tensor * mask.tensor)
    return merged


def _could_load(stored: torch.Tensor, expected: torch.Tensor) -> bool:
    """Says whether a stored tensor has a shape that the model's layer can be refitted to.

    A layer may have another number of outputs, and the first convolution of colour channels.
    """
    start = 2 if expected.ndim == 4 and expected.shape[1] == 3 else 1
    return stored.ndim == expected.ndim and stored.shape[start:] == expected.shape[start:]


def _preference(file: CheckpointFile, root: str) -> int:
    """Ranks a copy of the weights by where it lies: averaged first, then plain, then the rest."""
    top = root.partition(".")[0]
    # mmengine exchanges its two copies, and ema-pytorch keeps the plain one inside the averaged.
    is_plain = "online" in root or f"{top}.steps" in file.tensors
    has_not_begun = any(
        key == "n_averaged" and f"{root}.".startswith(holder) and bool(count == 0)
        for holder, key, count in entries(file.tree)
    )
    if "teacher" in root or has_not_begun or (is_plain and _AVERAGED.search(root)):
        return 2
    return 0 if _AVERAGED.search(root) else 1


class Weights:
    """One copy of a model's weights in a file. `part` is the user's choice of where it lies."""

    def __init__(self, file: CheckpointFile, expected: State, part: str | None):
        self.file, self._expected, self._part = file, expected, part
        is_pruned = any(name.endswith("_orig") for name in expected)
        self._stored = file.tensors if is_pruned else _unpruned(file.tensors)
        self._offered = [n for n in self._stored if part in (None, _TOP) or f".{part}." in f".{n}"]
        if not self._offered:
            tops = dict.fromkeys(name.partition(".")[0] for name in self._stored)
            raise ValueError(f"{file.path} has no weights under {part!r}. It has {listed(tops)}.")
        self._copies = find_copies(expected, self._stored)
        self.copy, *others = self._whole_copies()
        self.other_parts = [other.root or _TOP for other in others]

    def _fitting(self, copy: Copy) -> set[str]:
        """Returns the model's names for which this copy has a tensor of a usable shape."""
        pairs = copy.names.items()
        return {a for a, b in pairs if _could_load(self._stored[b].tensor, self._expected[a])}

    def _whole_copies(self) -> list[Copy]:
        """Returns the copies that fit the most of the model's tensors, the likeliest first.

        A copy that the user named is returned alone. Otherwise it prefers one with no unexplained
        weights beside it, then one that is not a teacher, then an averaged one. It raises if the
        copies are different models.
        """
        offered = find_copies(self._expected, self._offered) or [Copy("", {})]
        most = max(len(self._fitting(copy)) for copy in offered)
        whole = [copy for copy in offered if len(self._fitting(copy)) == most]
        if named := [copy for copy in whole if (copy.root or _TOP) == self._part]:
            return named
        copied = {name for copy in whole for name in copy.names.values()}
        spare = [n for n in self._offered if n not in copied and not _FOR_TRAINING.search(n)]
        whole.sort(key=lambda copy: _preference(self.file, copy.root))
        whole.sort(key=lambda copy: any(copy.holds(n) and n.endswith(".weight") for n in spare))
        shapes = {tuple(self._stored[n].tensor.shape for n in c.names.values()) for c in whole}
        if len(shapes) > 1 and most > len(self._expected) / 2:
            raise ValueError(
                f"{self.file.path} holds several different models. Choose one with --weights, or "
                f"weights= in Python: {listed(copy.root or _TOP for copy in whole)}."
            )
        return whole

    def used(self) -> dict[str, torch.Tensor]:
        """Returns the chosen copy's tensors, by the model's names."""
        return {ours: self._stored[theirs].tensor for ours, theirs in self.copy.names.items()}

    def unplaced(self) -> dict[str, torch.Tensor]:
        """Returns the unused tensors under the copy's root that have no reason to be left out.

        Their names are relative to that root.
        """
        start = len(f"{self.copy.root}.") if self.copy.root else 0
        used = set(self.copy.names.values())
        names = self._reasons(name for name in self._stored if name not in used)[""]
        return {name[start:]: self._stored[name].tensor for name in names if self.copy.holds(name)}

    def _lies_among_weights(self, name: str) -> bool:
        """Says whether a tensor is named like a layer's, or shares the chosen copy's state dict."""
        first = next(iter(self.copy.names.values()), name)
        is_layer = name.endswith((".weight", ".bias", ".running_mean", ".running_var"))
        return is_layer or self._stored[name].holder == self._stored[first].holder

    def _reasons(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Groups tensors' names by the reason why they may be left out.

        Those for which there is no reason go under the empty string.
        """
        used = self.used()
        memory = {(tensor.data_ptr(), tensor.shape) for tensor in used.values()}
        offered = set(self._offered)
        others = [
            copy
            for copy in self._copies
            if copy.root != self.copy.root and len(self._fitting(copy)) > len(used) / 2
        ]
        copied = {name for copy in others for name in copy.names.values()}
        apart = [copy for copy in others if not copy.holds(f"{self.copy.root}.")]

        def reason(name: str) -> str:
            tensor = self._stored[name].tensor
            if name in copied or any(copy.holds(name) for copy in apart):
                return _ANOTHER_COPY
            if not self._lies_among_weights(name):
                return _BOOKKEEPING
            if name not in offered:
                return f"outside {self._part!r}, which you chose"
            if (tensor.data_ptr(), tensor.shape) in memory:
                return _ALIAS
            if COMPUTED.search(name):
                return "computed by the model"
            return "used only in training" if _FOR_TRAINING.search(name) else ""

        reasons = defaultdict(list)
        for name in names:
            reasons[reason(name)].append(name)
        return reasons

    def left_out(self, translated: Iterable[str] = ()) -> dict[str, list[str]]:
        """Returns the unused tensors' names by reason, or raises if the model may need one.

        `translated` are those of `unplaced` that a library has found a place for.
        """
        root = f"{self.copy.root}." if self.copy.root else ""
        used = {*self.copy.names.values(), *(root + name for name in translated)}
        reasons = self._reasons(name for name in self._stored if name not in used)
        if needed := reasons.pop("", None):
            raise ValueError(self.refusal(needed))
        return dict(reasons)

    def refusal(self, names: list[str]) -> str:
        """Returns the error message for tensors that the architecture has no place for."""
        opening = f"{self.file.path} does not fit this architecture, which has no place for"
        if adapters := [name for name in names if _ADAPTER.search(name)]:
            return (
                f"{opening} the adapter {listed(adapters)}. The file does not say how strongly "
                "it acts. Merge it first (merge_and_unload in PEFT), or give the adapted module."
            )
        advice = "If they are part of your model, give a python: factory that builds all of it."
        outside = [name for name in names if name in self._stored and not self.copy.holds(name)]
        if outside == names:
            advice += f" If it predicts without them, say --weights={self.copy.root}."
        return f"{opening} {listed(names)}. {advice}"

    def state_assumptions(self, left_out: Mapping[str, list[str]]) -> None:
        """Notes as assumptions the chosen copy, the tensors left out, and any ignored wrapper."""
        name, root = self.file.name, self.copy.root or _TOP
        if self.other_parts:
            assume(
                f"{name} holds several sets of weights; {root!r} is used, not "
                f"{listed(map(repr, self.other_parts))}. --weights={self.other_parts[0]} chooses "
                "another."
            )
        for reason, names in left_out.items():
            is_told = reason == _ANOTHER_COPY and (self.other_parts or self._part)
            if reason not in (_BOOKKEEPING, _ALIAS) and not is_told:
                assume(f"Left out of {name}, as {reason}: {listed(names)}.")
        for ours, theirs in self.copy.names.items():
            inner = set(theirs.removeprefix(self.copy.root).split(".")) - {"", *ours.split(".")}
            if not all(map(_PLAIN_WRAPPER.fullmatch, inner)):
                assume(f"{theirs} in {name} is read as {ours}, as if its wrapper changed nothing.")
                break

    def rewritten(self, changed: State, suffix: str) -> bytes:
        """Returns the file's bytes, with new values for some of the model's tensors."""
        tensors = self.file.tensors
        for ours, value in changed.items():
            name = self.copy.names[ours]
            if name not in tensors:  # it was pruned
                tensors[f"{name}_mask"].tensor.fill_(1)
                name += "_orig"
            tensors[name].tensor.copy_(value)
        if self.other_parts:
            assume(f"Only the weights under {self.copy.root or _TOP!r} are repaired.")
        holders = {self._stored[name].holder for name in self.copy.names.values()}
        return self.file.content(suffix, holders)
