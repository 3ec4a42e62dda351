"""Tensors, modules and generators that are sent to a GPU land on the CPU.

Only the places where a device is named are patched. A torch function mode would catch more of them,
but it is off inside backward, and it slows every op.
"""

from collections.abc import Callable
from typing import Any

import torch

from ddpkit.rank import internals
from ddpkit.rank.cpu.notice import say_once

CPU = torch.device("cpu")
_LIKE = ["empty", "full", "ones", "rand", "randint", "randn", "zeros"]
_NEW = ["empty", "full", "ones", "tensor", "zeros"]
_TYPES = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]


def swap_tensors() -> None:
    for name in [*internals.factory_names(), "normal", *(f"{stem}_like" for stem in _LIKE)]:
        internals.wrap_factory(name, _placed)
    for stem in _NEW:
        internals.wrap_tensor_method(f"new_{stem}", _placed)
    for name in "cuda", "pin_memory", "record_stream":
        internals.wrap_tensor_method(name, _stays)
    internals.wrap_tensor_method("to", _moved)
    internals.wrap_traced_cuda(_stays)
    for name in "fftfreq", "rfftfreq":
        internals.wrap_factory(name, _placed, torch.fft)
    for owner in torch.nn.Module, torch.UntypedStorage, torch.TypedStorage:
        internals.wrap(owner, "cuda", _stays)
        internals.wrap(owner, "to", _moved)
    internals.wrap(torch.nn.Module, "to_empty", _placed)
    internals.wrap_default_device(_moved)
    torch.serialization.register_package(
        19,  # just ahead of torch's own loader for CUDA
        lambda storage: None,
        lambda storage, location: storage if is_cuda(location) else None,
    )

    vars(torch.cuda).update({f"{each}Tensor": getattr(torch, f"{each}Tensor") for each in _TYPES})
    internals.wrap_tensor_method("type", _retyped)
    internals.wrap(torch, "set_default_tensor_type", _retyped)
    _swap_generator()


def is_cuda(device: object) -> bool:
    """A bare number is a GPU's index."""
    if isinstance(device, torch.device | str):
        return str(device).startswith("cuda")
    return type(device) is int


def landing(device: Any) -> Any:
    """Where something ends up that is sent to this device."""
    if not is_cuda(device):
        return device
    say_once()
    return CPU


def _placed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = landing(kwargs["device"])
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _moved(original: Callable[..., Any], what: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (landing(args[0]), *args[1:])
    return _placed(original, what, *args, **kwargs)


def _stays(original: object, what: Any, /, *_: object, **__: object) -> Any:
    say_once()
    return what


def _retyped(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a type that is given by name, as in "torch.cuda.FloatTensor"."""
    given = (each.replace(".cuda.", ".") if isinstance(each, str) else each for each in args)
    return original(*given, **kwargs)


def _swap_generator() -> None:
    """The class is written in C++, so another takes its name. That one makes real generators."""
    real: Any = torch.Generator

    class Meta(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not Generator:
                return super().__call__(*args, **kwargs)
            return _placed(real, *map(landing, args), **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return issubclass(type(value), real if cls is Generator else cls)

    class Generator(real, metaclass=Meta):  # type: ignore[misc]
        __module__, __qualname__ = "torch", "Generator"

    vars(torch).update(Generator=Generator)
