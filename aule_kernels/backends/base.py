"""What a back end and its kernels offer the dispatcher."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.problem import Problem, Tensors, dtype_name
from aule_kernels.core.settings import Settings


class Upstream(NamedTuple):
    """The forward pass's results, and the gradients that arrived for them."""

    out: Tensor
    lse: Tensor
    out_grad: Tensor
    lse_grad: Tensor | None


Result = tuple[Tensor, Tensor | None]  # the output, and the LSE if it is wanted
Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]  # of query, key, value and mask
Forward = Callable[[Tensors], Result]
Backward = Callable[[Tensors, Upstream], Gradients]
IsUsable = Callable[[str], bool]  # whether the back end of this name is on, runs on the device, and has not failed

ROUNDS_SCORES = "its scores may have 16 bits, and fp32_scores is on"
LACKING = {"int8": "only the triton and vulkan back ends have it", "sparse": "this kernel does not have it"}


class Approximation(NamedTuple):
    """Of those that the settings ask for, the ones that a call gets, and why it does not get the others."""

    applied: tuple[str, ...]
    declined: tuple[str, ...]

    @classmethod
    def of(cls, objections: Mapping[str, str | None]) -> "Approximation":
        applied = tuple(name for name, objection in objections.items() if objection is None)
        return cls(applied, tuple(f"{name} not used: {why}" for name, why in objections.items() if why))


class Kernel(abc.ABC):
    """One implementation of attention. The class attributes declare what it takes."""

    name: str
    detail = ""  # tells it from other kernels of its name, such as by its tile
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32)
    max_head_dim: int | None = None
    takes_extras = True  # everything in Problem.extras
    trains = True
    differentiates_masks = False
    # True if the forward pass is made of torch operations that autograd follows by itself.
    uses_autograd = False
    capturable = True  # by a CUDA graph
    is_ours = True  # torch's own kernels round as they please, so their first-use check is a gentle one
    may_crash = False  # its driver can take the process down, so its first-use check begins with a rehearsal

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        """Every reason that this kernel cannot take the call."""
        reasons = []
        if problem.dtype not in self.dtypes:
            reasons.append(f"{dtype_name(problem.dtype)} is not supported")
        if self.max_head_dim and (width := max(problem.head_dim, problem.value_dim)) > self.max_head_dim:
            reasons.append(f"head_dim {width} is above {self.max_head_dim}")
        if not self.takes_extras:
            reasons += [f"no support for {extra}" for extra in problem.extras]
        if problem.needs_grad and not self.trains:
            reasons.append("it is inference-only, and this call needs gradients")
        elif problem.mask and problem.mask.needs_grad and not self.differentiates_masks:
            reasons.append("the mask needs a gradient")
        return reasons

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        return Approximation.of({name: LACKING[name] for name in settings.approximations})

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence["Kernel"]:
        """The few kernels to time for a call that this one takes, the likeliest first. `wide` is for `aule tune`."""
        return (self,)

    def compile(self, problem: Problem, settings: Settings) -> None:  # noqa: B027
        """Do the slow part of `prepare` now. It must not touch the GPU: it runs beside the user's own work."""

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int] | None:
        """Queries and keys for a first-use check: few and ragged, yet running the problem's compiled code.

        None for a kernel that no driver compiles, and that needs no check.
        """
        return None

    def rehearse(self, problem: Problem, settings: Settings) -> bool:
        """If it `may_crash`: compile and run it in another process. False if that lost the device."""
        return True

    @abc.abstractmethod
    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        """Do all the planning now: the result is cached and called on the hot path.

        It returns the LSE as well if the problem needs the LSE or gradients.
        """

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        raise NotImplementedError(f"{self.name} has no backward pass of its own")


@dataclasses.dataclass(frozen=True)
class Status:
    """What `aule doctor` shows. `missing` says why the back end cannot run here, and the remedy."""

    missing: str | None = None
    version: str = ""
    devices: tuple[str, ...] = ()


class Backend(abc.ABC):
    name: str

    @abc.abstractmethod
    def status(self, settings: Settings) -> Status: ...

    @abc.abstractmethod
    def kernels(self, problem: Problem, settings: Settings) -> Sequence[Kernel]:
        """The kernels to try, best first. Called only if `refusals` has none."""

    def self_test(self, settings: Settings) -> str | None:
        """For `aule doctor`: run something, since `status` only looks. Returns what went wrong, and the remedy."""
        return None

    def remedy(self, error: Exception) -> str:
        """What a user can do about a kernel that raised this."""
        return ""

    def identity(self, settings: Settings) -> str:
        """What its results and speed depend on, beyond torch and the tensors' device."""
        return ""

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        """Reasons that hold for all of its kernels."""
        return []

    def runs_on(self, problem: Problem, settings: Settings) -> Hashable:
        """The device that does the work. A failure on one device says nothing about another."""
        return problem.device

    def copies(self, problem: Problem) -> bool:
        """Whether it must copy the tensors out of a GPU's memory, where another back end would read them in place."""
        return False

    def passed_over(self, problem: Problem, settings: Settings, is_usable: IsUsable) -> str | None:
        """Why `auto` does not consider this back end. It may still be named."""
        return None

    def advice(self, problem: Problem, settings: Settings) -> str | None:
        """For a call that `auto` would have timed it on: the setting that alone keeps it out."""
        return None


def full_precision(problem: Problem) -> contextlib.AbstractContextManager[object]:
    if torch.amp.is_autocast_available(problem.device.type):
        return torch.autocast(problem.device.type, enabled=False)
    return contextlib.nullcontext()


def new_output(problem: Problem) -> Tensor:
    return torch.empty_strided(problem.out_shape, problem.out_strides, dtype=problem.dtype, device=problem.device)


def new_lse(problem: Problem) -> Tensor:
    return torch.empty(problem.out_shape[:3], dtype=torch.float32, device=problem.device)


def compact(tensor: Tensor) -> Tensor:
    """A 4-D view without the repeats that `expand` made, so that a copy of it stays small."""
    view = tensor[(None,) * (4 - tensor.ndim)]
    return view[tuple(slice(None) if stride else slice(1) for stride in view.stride())]
