"""A processor's twin: the same state and the same code, with its attention on Aule."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from aule_kernels.core.errors import InputError
from aule_kernels.core.settings import Layer, with_role
from aule_kernels.integrations.diffusers.diffusers_private import scores_may_be_skipped
from aule_kernels.integrations.diffusers.fusion import norms_to_fuse, run_fused
from aule_kernels.integrations.diffusers.fusion.blank import as_one_operation
from aule_kernels.integrations.diffusers.takeover import Rebound, may_enter_a_mode, rebound, run_watched

_ORIGINAL = "_aule_original"


class _Signature(inspect.Signature):
    """Its parameters are a dict. Once any dict has changed, torch's compiler refuses a mapping proxy made earlier."""

    def __init__(self, parameters: Sequence[inspect.Parameter], **options: Any) -> None:
        super().__init__(parameters, **options)
        self._by_name = {parameter.name: parameter for parameter in parameters}

    @property
    def parameters(self) -> Any:
        return self._by_name


def _process(owner: Any, layer: Layer, stock: object, fast: Rebound | None, /, *args: Any, **kwargs: Any) -> Any:
    """`args` start with the processor."""
    is_current = fast is not None and owner.__call__ is stock and fast.is_current()
    if is_current and fast and fast.is_complete:
        return fast.call(*args, **kwargs)
    if may_enter_a_mode(*args):
        return run_watched(owner.__name__, layer, owner.__call__, *args, **kwargs)
    return (fast.call if is_current and fast else owner.__call__)(*args, **kwargs)


@functools.cache
def _twin_class(owner: type, layer: Layer) -> type:
    @functools.wraps(owner.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # No closure: before 2.9, torch's compiler would look for it through `__class__`, which is the owner.
        owner, layer, stock, fast, for_fusion = self._aule_routes
        if scores_may_be_skipped():
            return owner.__call__(self, *args, **kwargs)
        if torch.compiler.is_compiling() or not (norms := norms_to_fuse(layer, args, kwargs)):
            return _process(owner, layer, stock, fast, self, *args, **kwargs)
        if fast is not None and fast.is_complete and owner.__call__ is stock and fast.is_current():
            return run_fused(functools.partial(for_fusion.call, self), stock, True, norms, args, kwargs)
        code = (owner.__call__, *(id(home.get(name)) for home, name, _ in (fast.copied if fast else ())))
        process = functools.partial(_process, owner, layer, stock, for_fusion, self)
        return run_fused(process, code, False, norms, args, kwargs)

    # diffusers drops every keyword that this signature lacks, and reads it anew on each call.
    call.__signature__ = _Signature.from_callable(owner.__call__)  # type: ignore[attr-defined]
    members = {
        "__slots__": (_ORIGINAL,),
        "__call__": call,
        "_aule_routes": (owner, layer, owner.__call__, rebound(owner, layer), rebound(owner, layer, as_one_operation)),
        # diffusers looks processors up by their exact class, and makes new ones from it.
        "__class__": property(lambda self: owner),
        "__reduce_ex__": lambda self, protocol: (twin_of, (original_of(self), layer)),
    }
    return type(f"Aule{owner.__name__}", (owner,), members)


def original_of(processor: Any) -> Any:
    return getattr(processor, _ORIGINAL) if hasattr(type(processor), _ORIGINAL) else processor


def twin_of(processor: Any, layer: Layer) -> Any:
    """It shares the original's attributes, so weights, scales and state-dict keys are the original's."""
    original = original_of(processor)
    if inspect.isroutine(original) or isinstance(original, functools.partial):
        raise InputError(f"An attention processor must be an instance of a class, not {original!r}.")
    owner: type = type(original)
    twin: Any = object.__new__(_twin_class(owner, with_role(layer)))
    object.__setattr__(twin, "__dict__", original.__dict__)
    object.__setattr__(twin, _ORIGINAL, original)
    return twin
