"""Lets a kernel run inside any JAX program, whatever its caller's mesh and promotion rules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from flax import serialization
from jax.sharding import NamedSharding, PartitionSpec

from coe_jax.arrays import is_traced, is_tracing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Kind = TypeVar("Kind", bound=type)

STATIC = {"static": True}  # marks a field of a `pytree` that is no array


@contextlib.contextmanager
def _numpy_promotion() -> Iterator[None]:
    """Turns on JAX's default rank and dtype promotion, which a caller may have made strict."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _sharding_of(output: Any, rows: Any, mesh: Any) -> NamedSharding:
    """Shards an output's leading axes like those of `rows`, as far as their lengths agree."""
    spec = []
    if rows is not None:
        for output_length, rows_length, axes in zip(
            output.shape, rows.shape, rows.sharding.spec, strict=False
        ):
            if output_length != rows_length:
                break
            spec.append(axes)
    return NamedSharding(mesh, PartitionSpec(*spec))


def _on_any_mesh(function: Callable, by_row: bool, arguments: Any) -> Any:
    """Calls `function` on `arguments`, a pair (args, kwargs), with XLA choosing the shardings.

    An explicit mesh would otherwise want each product's sharding spelled out. On such a mesh the
    results are replicated or, with `by_row`, sharded like the first sharded argument.
    """
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    types = [jax.typeof(array) for array in arrays.values()]
    divided = [array_type for array_type in types if any(array_type.sharding.spec)]
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty and divided and is_traced(arrays):
        mesh = divided[0].sharding.mesh
    if not mesh.explicit_axes:
        return function(*arguments[0], **arguments[1])

    def of_arrays(given: dict[int, Any]) -> Any:
        """Calls the function with `given` in place of the arrays among its arguments."""
        args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(leaves)) | given).values())
        return function(*args, **kwargs)

    with jax.sharding.use_abstract_mesh(mesh):
        automatic = functools.partial(jax.sharding.auto_axes, of_arrays, axes=mesh.explicit_axes)
        shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), arrays)
        rows = divided[0] if by_row and divided else None
        shardings = jax.tree.map(lambda output: _sharding_of(output, rows, mesh), shapes)
        return automatic(out_sharding=shardings)(arrays)


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a public function to run on any mesh, with the same result on every device."""

    @functools.wraps(function)
    def composing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _numpy_promotion():
            return _on_any_mesh(function, False, (args, kwargs))

    return composing


def row_kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a public function that returns a row for each input row, to run on any mesh.

    Each row of the result stays on the device of its input row.
    """

    @functools.wraps(function)
    def composing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _numpy_promotion():
            return _on_any_mesh(function, True, (args, kwargs))

    return composing


def host_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function that loops in Python and places its own work on devices.

    Unless a `jit` is recording, the caller's mesh is unset while it runs.
    """

    @functools.wraps(function)
    def unset(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        keeps_mesh = jax.sharding.get_abstract_mesh().empty or is_tracing()
        with _numpy_promotion(), contextlib.nullcontext() if keeps_mesh else jax.set_mesh(None):
            return function(*args, **kwargs)

    return unset


def pytree(kind: Kind) -> Kind:
    """Registers a dataclass of arrays with JAX, which serves Orbax too, and with Flax.

    Those libraries store only arrays, so a restored value has its template's `STATIC` fields.
    """
    names = [field.name for field in dataclasses.fields(kind) if field.metadata != STATIC]

    def stored(value: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(value, name)) for name in names}

    def restored(like: Any, state: dict[str, Any]) -> Any:
        parts = {n: serialization.from_state_dict(getattr(like, n), state[n]) for n in names}
        return dataclasses.replace(like, **parts)

    serialization.register_serialization_state(kind, stored, restored)
    return jax.tree_util.register_dataclass(kind)
