"""Runs a user's model the same way whatever modes its caller, or its own code, have set."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HALVES = (torch.float16, torch.bfloat16)
_CHECKPOINTING = ("grad_checkpointing", "gradient_checkpointing", "memory_efficient")


def to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def weight_bytes(module: nn.Module) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the raw bytes of each tensor in the module's state dict."""
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor):
            yield name, value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def random_state(device: torch.device) -> Tensor:
    """Returns the state of the generator from which a model on this device draws."""
    if device.type in ("cuda", "mps", "xpu"):
        return torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state()


class Interceptor(TorchFunctionMode):
    """A context in which `see` runs each torch call on tensors, and returns its result.

    `see` gets the call's name without outer underscores, the function and its arguments.
    """

    def __init__(self, see: Callable[[str, Callable, tuple, dict[str, Any]], Any]):
        super().__init__()
        self._see = see

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "get").strip("_"), kwargs or {}
        # Reading an attribute or switching a mode computes nothing, so `see` is not asked.
        if name == "get" or next(tensors_in([args, list(kwargs.values())]), None) is None:
            return func(*args, **kwargs)
        return self._see(name, func, args, kwargs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in a value, looking inside nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def idle_buffers(module: nn.Module, sample: Tensor) -> set[str]:
    """Names the buffers that a forward pass never reads or only counts in, as steps do."""
    read: set[int] = set()

    def see(_: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        read.update(map(id, tensors_in([args, list(kwargs.values())])))
        return function(*args, **kwargs)

    before = dict(module.named_buffers(remove_duplicate=False))
    values = {name: buffer.clone() for name, buffer in before.items()}
    with Interceptor(see):
        module(sample.clone())
    after = dict(module.named_buffers(remove_duplicate=False))
    return {
        name
        for name, buffer in before.items()
        if id(buffer) not in read or not torch.equal(values[name], after[name])
    }


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _switch(stack: contextlib.ExitStack, backend: Any, name: str, value: Any) -> None:
    """Sets an attribute of a torch back end until the stack closes."""
    stack.callback(setattr, backend, name, getattr(backend, name))
    setattr(backend, name, value)


@contextlib.contextmanager
def _full_float32() -> Iterator[None]:
    """Turns off reduced float32 precision, such as TF32, while the context lasts.

    TF32 moves a logit's third digit. torch has two sets of switches, and insists that the older
    agree with the newer. Setting the older also sets the newer.
    """
    cuda, cudnn, cpu = (getattr(torch.backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    newer = cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn
    before = [backend.fp32_precision for backend in newer]
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(RuntimeError):  # the caller has set only the newer
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            with contextlib.suppress(RuntimeError):
                if cudnn.allow_tf32:
                    _switch(stack, cudnn, "allow_tf32", False)
            for backend in (torch.backends, *newer):
                if backend.fp32_precision not in ("ieee", "none"):
                    _switch(stack, backend, "fp32_precision", "ieee")
            yield
    finally:
        for backend, precision in zip(newer, before, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextlib.contextmanager
def ordinary(gradients: bool) -> Iterator[None]:
    """Runs torch in full float32, outside inference mode and autocast, with gradients on or off.

    The caller's modes are restored afterwards.
    """
    with (
        _full_float32(),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        _without_autocast(),
    ):
        yield


def place(module: nn.Module, device: torch.device | str) -> None:
    """Moves a module to a device in float32, with the tensors that it holds as plain attributes."""

    def placed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device, torch.float32 if value.is_floating_point() else None)
        if type(value) in (list, tuple) and any(isinstance(item, Tensor) for item in value):
            return type(value)(map(placed, value))
        return value

    for part in hookable(module.float().to(device)).values():
        vars(part).update({name: placed(value) for name, value in vars(part).items()})


def kept(tensor: Tensor) -> Callable[[], Tensor]:
    """Holds a tensor for a backward pass, and returns a function that fetches it.

    That function raises if the tensor has been overwritten since.
    """
    held, version = tensor.detach(), tensor._version

    def fetch() -> Tensor:
        if held._version != version:
            raise RuntimeError("it overwrites a tensor that the backward pass needs")
        return held

    return fetch


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Records one operation for autograd, even under `no_grad` or activation checkpointing."""
    with ordinary(True), torch.autograd.graph.saved_tensors_hooks(kept, lambda fetch: fetch()):
        yield


def _leniently(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs one torch call without autocast, undoing a cast to half precision.

    It also restores the batch axis if a bare `squeeze` removes it from a batch of one.
    """
    with _without_autocast():
        result = function(*args, **kwargs)
    if name in ("half", "bfloat16", "to", "type") and getattr(result, "dtype", None) in _HALVES:
        return args[0].to(result.device, torch.float32)
    if name == "squeeze" and len(args) == 1 and not kwargs and args[0].shape[:1] == (1,):
        return result[None]
    return result


def make_lenient(module: nn.Module) -> None:
    """Patches a module to stay in float32, and to keep a batch of one through a bare `squeeze`."""

    def forward(original: Callable, batch: Tensor) -> Any:
        with Interceptor(_leniently):
            return original(batch)

    module.forward = functools.partial(forward, module.forward)


def _detaching(name: str, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs one torch call, but deep-copies a tensor that is not a leaf by detaching it.

    Pruning, weight norms and stored activations leave such tensors, which torch will not copy.
    """
    if name == "deepcopy" and not args[0].is_leaf:
        return args[0].detach().clone()
    return function(*args, **kwargs)


def _uncopyable(module: nn.Module) -> dict[int, Any]:
    """Returns a `deepcopy` memo of the attributes that a copy has to share with the module.

    These are attributes that cannot be copied, such as locks, open files and loggers.
    """
    shared: dict[int, Any] = {}
    parts = {id(part): part for part in module.modules()}
    for part in hookable(module).values():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers", "_modules"):
                try:
                    copy.deepcopy(value, dict(parts))
                except Exception:
                    shared[id(value)] = copy.copy(value) if name.endswith("_hooks") else value
    return shared


def own_copy(module: nn.Module) -> nn.Module:
    """Returns a deep copy of a module in evaluation mode, without what serves only training.

    That is parallel wrappers, compilation, activation checkpointing and backward hooks.
    """
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            "A TorchScript model hides its layers. Give the Python model, with the script's "
            "state_dict() as its checkpoint."
        )
    try:
        with Interceptor(_detaching):
            module = getattr(module, "_orig_mod", module)
            module = copy.deepcopy(module, _uncopyable(module))
            module.eval()
    except Exception as error:
        raise ValueError(
            f"The model cannot be copied and put in evaluation mode ({error}). Give a function "
            "that builds it, with its state dict as the checkpoint."
        ) from error
    for part in hookable(module).values():
        part._backward_hooks.clear()
        part._backward_pre_hooks.clear()
        if "_orig_mod" in part._modules:
            part.forward = part.get_submodule("_orig_mod").__call__
        for switch in _CHECKPOINTING:
            if getattr(part, switch, None) is True:
                setattr(part, switch, False)
    return module


def hookable(model: nn.Module) -> dict[str, nn.Module]:
    """Returns a model's modules by name, except TorchScript's, which take no hooks."""
    parts = model.named_modules()
    return {name: part for name, part in parts if not isinstance(part, torch.jit.ScriptModule)}
