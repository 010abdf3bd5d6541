"""Reads a pickle's tensors, arrays and containers. Nothing that it names is imported or called."""

import pickle
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class Inert(dict):
    """A harmless stand-in for any pickled object, whose items and attributes become its items.

    Its class has the name of the object's class.
    """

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


class _StoredType:
    """A pickled NumPy type. NumPy's own unpickling is not safe against a forged state."""

    def __init__(self, code: str, *_: Any):
        self._code = code
        self._order: Any = "="

    def __setstate__(self, state: tuple) -> None:
        self._order = state[1]

    def values(self, data: bytes | list) -> np.ndarray | None:
        """Returns the flat array in some data, or `None` unless it has numbers or texts."""
        if isinstance(data, list):
            return np.array(data, object) if all(isinstance(item, str) for item in data) else None
        dtype = np.dtype(self._code).newbyteorder(self._order)
        return np.frombuffer(data, dtype) if dtype.kind in "biufU" and dtype.itemsize else None


class StoredArray:
    """A pickled NumPy array. Its `values` are `None` unless it has numbers or texts."""

    def __init__(self, *_: Any):
        self.values: np.ndarray | None = None

    def __setstate__(self, state: tuple) -> None:
        shape, dtype, is_by_column, data = state[-4:]
        if (values := dtype.values(data)) is not None:
            self.values = values.reshape(shape, order="F" if is_by_column else "C")


def _scalar(dtype: _StoredType, data: bytes) -> Any:
    """Rebuilds a pickled NumPy scalar."""
    values = dtype.values(data)
    return Inert() if values is None else values[0]


def _buffered_array(
    data: bytes, dtype: _StoredType, shape: tuple, order: str, *_: Any
) -> StoredArray:
    """Rebuilds an array as pickle's protocol 5 stores it."""
    array = StoredArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _rebuilt_tensor(storage: Any, offset: int, size: tuple, stride: tuple, *_: Any) -> torch.Tensor:
    """Rebuilds a pickled tensor as a view of its storage, in place of torch's own function."""
    return torch.empty(0, dtype=storage.dtype).set_(storage, offset, size, stride)


_BUILDERS: dict[str, Callable] = {
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "__builtin__.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 stores bytes
    "numpy.dtype": _StoredType,
    "numpy.core.multiarray._reconstruct": StoredArray,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _buffered_array,
    "torch._utils._rebuild_tensor": _rebuilt_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuilt_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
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
        build = _BUILDERS.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        return _Sealed(build) if build else type(name, (Inert,), {})


# For `torch.load`. Its own safe reader knows only protocol 2, and no class that it was not told of.
INERT_PICKLE = types.SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)
