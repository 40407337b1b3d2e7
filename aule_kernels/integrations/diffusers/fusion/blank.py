"""A tensor that has a layout, and no values yet."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from aule_kernels.integrations.diffusers.fusion import trace
from aule_kernels.integrations.diffusers.fusion.trace import Function
from aule_kernels.platform.modes import unpatched
from aule_kernels.platform.torch_private import function_mode_count

if TYPE_CHECKING:
    from aule_kernels.integrations.diffusers.fusion.deferring import Deferrer

NOT_PUT_OFF = object()


def _shortcut(name: str, reported_as: str | None = None) -> Function:
    """torch takes longer to bring a method to `__torch_function__` than it would take to launch its kernel."""
    method, function = getattr(Tensor, name), getattr(Tensor, reported_as or name)

    def shortcut(*args: Any, **kwargs: Any) -> Any:
        result = NOT_PUT_OFF if function_mode_count() else args[0].deferrer.put_off(function, args, kwargs)
        return method(*args, **kwargs) if result is NOT_PUT_OFF else result

    return shortcut


class Blank(Tensor):
    """It stands for a value of its deferrer's trace, or for a norm's input. It turns into a plain tensor in place."""

    deferrer: "Deferrer"
    like: Tensor  # the same layout: on the meta device, or the norm's input itself
    number: int | None  # None for a norm's input
    place: int  # among its deferrer's blanks

    shape, ndim, dtype, size, dim = (
        property(operator.attrgetter(f"like.{name}")) for name in ("shape", "ndim", "dtype", "size", "dim")
    )  # type: ignore[assignment]
    device = property(operator.attrgetter("deferrer.device"))  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in trace.LAYOUT_QUERIES:
            return func(args[0].like, *args[1:], **kwargs)
        if func in trace.DEVICE_QUERIES:
            return func(torch.empty(0, device=args[0].device))
        func = unpatched(func)
        if trace.reads_only_a_type(func, args):
            return args[0].to(args[1].device, args[1].dtype)
        blanks = blanks_among(args, kwargs)
        if blanks and (result := blanks[0].deferrer.put_off(func, args, kwargs)) is not NOT_PUT_OFF:
            return result
        fill(blanks)
        return func(*args, **kwargs)


_MOVES = ("to", "float", "view", "reshape", "unflatten", "flatten", "transpose", "swapaxes", "unbind", "chunk")
for _name in (*_MOVES, "contiguous", "pow", "mean", "addcmul_", "__getitem__", "__setitem__"):
    setattr(Blank, _name, _shortcut(_name))
for _name in ("mul", "add", "sub", "neg"):
    setattr(Blank, f"__{_name}__", _shortcut(f"__{_name}__", _name))


def blanks_among(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Blank]:
    blanks = []
    for each in (*args, *kwargs.values()):
        if (kind := type(each)) is Blank:
            blanks.append(each)
        elif issubclass(kind, (tuple, list)):
            blanks += blanks_among(each, {})
    return blanks


def fill(blanks: list[Blank]) -> None:
    """Something is about to read these."""
    for blank in blanks:
        if type(blank) is Blank:
            blank.deferrer.fill([each for each in blanks if type(each) is Blank and each.deferrer is blank.deferrer])


def as_one_operation(attention: Function) -> Function:
    """Aule's attention reads a tensor's memory without asking torch, so this asks first."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        if function_mode_count():
            return handle_torch_function(attend, (), *args, **kwargs)
        fill(blanks_among(args, kwargs))
        return attention(*args, **kwargs)

    return attend
