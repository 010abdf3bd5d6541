"""Reads and rewrites checkpoint files. Nothing that a pickle names is imported or called."""

import io
import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

_SAVE_AS = "Save it with torch.save(model.state_dict(), path)."


class Inert(dict):
    """A harmless stand-in for any pickled object, whose items and attributes become its items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any):
        super().__init__(*(argument for argument in arguments[:1] if isinstance(argument, dict)))

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {})

    def __call__(self, *_: Any) -> "Inert":
        return Inert()

    def append(self, item: Any) -> None:
        self[len(self)] = item

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)


def _rebuilt_tensor(storage: Any, offset: int, size: tuple, stride: tuple, *_: Any) -> torch.Tensor:
    """Rebuilds a pickled tensor as a view of its storage, in place of torch's own function."""
    return torch.empty(0, dtype=storage.dtype).set_(storage, offset, size, stride)


_BUILDERS: dict[str, Callable] = {
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "torch._utils._rebuild_tensor": _rebuilt_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuilt_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
}


class _Sealed:
    """A wrapper of a function, on which a pickle can set no attribute."""

    def __init__(self, function: Callable):
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, _: Any) -> None:
        raise pickle.UnpicklingError("it tampers with a function")


class _Unpickler(pickle.Unpickler):
    """An unpickler that builds tensors and plain containers, and makes other classes `Inert`."""

    def find_class(self, module: str, name: str) -> Any:
        build = _BUILDERS.get(f"{module}.{name}")
        return _Sealed(build) if build else Inert


# torch's own safe reader knows only pickle protocol 2, and no class that it was not told of.
_PICKLE = types.SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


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


def _plain(value: Any) -> Any:
    """Copies nested containers so that they can be saved again.

    An `Inert` becomes a dict, or is dropped where it is a key. Other callables become `None`.
    """
    if not isinstance(value, Mapping | list | tuple):
        return None if callable(value) else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if not isinstance(key, Inert)}
    return type(value)(map(_plain, value))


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
        return torch.load(content, keep, _PICKLE, weights_only=False)  # type: ignore[arg-type]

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
            return state_bytes(_plain(self.tree), suffix)
        content = io.BytesIO()
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(content, "w") as new:
            for name, record in zip(old.namelist(), self._records, strict=True):
                if record in storages:
                    values = torch.empty(0, dtype=torch.uint8).set_(storages[record])
                    new.writestr(name, values.numpy().tobytes())
                else:
                    new.writestr(name, old.read(name))
        return content.getvalue()
