"""Reads and rewrites checkpoint files. Nothing that a pickle names is imported or called."""

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from bridge.checkpoints.unpickling import INERT_PICKLE, Inert, StoredArray

_SAVE_AS = "Save it with torch.save(model.state_dict(), path)."
_ALIGNMENT = 64  # bytes, at which torch starts each record of an archive, so that it can be mapped


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint, with the location of the state dict that holds it."""

    tensor: torch.Tensor
    holder: str  # the prefix of its dotted name that locates its state dict


def _module_state(module: Mapping, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the names and tensors of the state dict of a module that was pickled whole."""
    unsaved = module.get("_non_persistent_buffers_set", ())
    for name, tensor in (module["_parameters"] | module["_buffers"]).items():
        if name not in unsaved:
            yield prefix + name, tensor
    for name, child in module["_modules"].items():
        if child is not None:
            yield from _module_state(child, f"{prefix}{name}.")


def entries(value: Any, holder: str = "", above: tuple = ()) -> Iterator[tuple[str, str, Any]]:
    """Yields every item nested in a value, however deep, as (holder, key, item).

    The holder is the dotted name of the item's container. `above` has the ids of the containers
    that have been entered, so that a cycle ends.
    """
    items: Any = enumerate(value) if isinstance(value, list | tuple) else ()
    if isinstance(value, Mapping):
        items = _module_state(value) if "_modules" in value else value.items()
    for key, item in items:
        yield holder, str(key), item
        if isinstance(item, Mapping | list | tuple) and id(item) not in above:
            yield from entries(item, f"{holder}{key}.", (*above, id(item)))


def _as_saved(value: Any) -> Any:
    """Copies nested containers so that they can be saved again, or raises if anything is lost."""
    if isinstance(value, StoredArray) and value.values is not None:
        return value.values.copy()
    if isinstance(value, Inert | StoredArray) or callable(value):
        raise ValueError(
            "The checkpoint has torch's format from before 1.6, and holds objects that could not "
            "be written again. Repair with --output=FILE.safetensors, which has the weights alone."
        )
    if isinstance(value, Mapping):
        return {_as_saved(key): _as_saved(item) for key, item in value.items()}
    return type(value)(map(_as_saved, value)) if isinstance(value, list | tuple) else value


def _aligned(name: str, position: int) -> zipfile.ZipInfo:
    """Returns the header of an archive's record, padded so that its data is aligned."""
    info = zipfile.ZipInfo(name)
    padding = (
        -(position + len(name.encode()) + 34) % _ALIGNMENT
    )  # a header and a field have 34 bytes
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return info


def is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def state_bytes(state: Mapping[str, torch.Tensor], suffix: str, metadata: Any = None) -> bytes:
    """Serialises a state dict: as safetensors for that suffix, and otherwise by `torch.save`."""
    if is_safetensors(suffix):
        separate = {name: tensor.contiguous().clone() for name, tensor in state.items()}
        return safetensors.torch.save(separate, metadata or {"format": "pt"})
    content = io.BytesIO()
    torch.save(state, content)
    return content.getvalue()


class CheckpointFile:
    """A checkpoint file, read without running any code from it.

    `tensors` has its tensors by their dotted paths. They may be changed in place before `content`
    is called.
    """

    def __init__(self, path: str):
        self.path, self.name = path, Path(path).name
        self._storages: list[torch.UntypedStorage] = []
        self._records: list[str] = []  # the names in the zip archive, if the file is one
        self._metadata = None
        try:
            self.tree = self._read()
            located = [entry for entry in entries(self.tree) if isinstance(entry[2], torch.Tensor)]
        except Exception as error:
            raise ValueError(f"{path} is damaged or not a checkpoint: {error}") from error
        self.tensors = {
            holder + key: StoredTensor(tensor, holder) for holder, key, tensor in located
        }
        if not self.tensors:
            raise ValueError(
                f"{path} holds no plain tensors, and loading pickled objects could run code. "
                + _SAVE_AS
            )

    def _read(self) -> Any:
        """Returns the file's nested contents, and keeps what `content` needs to rewrite it."""
        if is_safetensors(self.path):
            with safetensors.safe_open(self.path, "pt") as file:
                self._metadata = file.metadata()
                return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        # Given a path, torch could take the file for a tar archive and unpack it.
        content = io.BytesIO(Path(self.path).read_bytes())
        if content.read(2) == b"PK":
            self._records = [name.partition("/")[2] for name in zipfile.ZipFile(content).namelist()]
        if any(name.lower().startswith("constants.pkl") for name in self._records):
            raise ValueError(f"it is TorchScript, which holds code. {_SAVE_AS}")

        def keep(storage: torch.UntypedStorage, _: str) -> torch.UntypedStorage:
            self._storages.append(storage)
            return storage

        content.seek(0)
        return torch.load(content, keep, INERT_PICKLE, weights_only=False)  # type: ignore[arg-type]

    def content(self, suffix: str, holders: set[str]) -> bytes:
        """Returns the file's bytes, with its tensors as they are now.

        If the file or `suffix` is safetensors, only the state dicts in `holders` are written.
        """
        if is_safetensors(suffix) or is_safetensors(self.path):
            start = len(min(holders, key=len)) if len(holders) == 1 else 0
            state = {n[start:]: s.tensor for n, s in self.tensors.items() if s.holder in holders}
            return state_bytes(state, suffix, self._metadata)
        # torch numbers an archive's storages in the order in which it reads them.
        storages = {f"data/{number}": storage for number, storage in enumerate(self._storages)}
        if not set(storages) <= set(self._records):  # the format from before zip archives
            return state_bytes(_as_saved(self.tree), suffix)
        content = io.BytesIO()
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(content, "w") as new:
            for name, record in zip(old.namelist(), self._records, strict=True):
                if record in storages:
                    values = torch.empty(0, dtype=torch.uint8).set_(storages[record])
                    data = values.numpy().tobytes()
                else:
                    data = old.read(name)
                new.writestr(_aligned(name, content.tell()), data)
        return content.getvalue()
