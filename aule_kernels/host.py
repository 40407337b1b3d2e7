"""The entry point for a program, such as ComfyUI, that hands its attention to Aule."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from aule_kernels.dispatch import dispatch
from aule_kernels.errors import InputError
from aule_kernels.ops import attend
from aule_kernels.problem import Options, Tensors
from aule_kernels.report import Call
from aule_kernels.scope import count, entered
from aule_kernels.sdpa import autocast
from aule_kernels.settings import NO_LAYER, Settings, make_layer

_NO_INT8 = make_layer({"precision": "exact"})


class Host:
    """A host's settings and cancel check. `configure` overrides these settings.

    Enter `running()` around the model, outside any compiled region, and call `attention` inside it.
    A compiled graph then holds no settings, so they can change without a recompile.
    `cancel` runs between the pieces of a long call, and whatever it raises reaches the caller.
    """

    def __init__(self, *, cancel: Callable[[], object] | None = None, **settings: object) -> None:
        self._layer = make_layer(settings)
        self._cancel = cancel

    @contextlib.contextmanager
    def running(self, progress: float | None = None) -> Iterator[Settings]:
        """`progress` is the share of the denoising run that is done. `approximate_range` is compared with it."""
        with (
            entered(hosted=self._layer, cancel=self._cancel) as outer,
            entered(exact=outer.is_exact_at(progress)) as scope,
        ):
            yield scope.settings()

    @staticmethod
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        may_quantise: bool = True,
        replaced: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Attention over (batch, heads, length, head_dim), never causal.

        `replaced` computes this same call with the host's own attention. It takes the calls that Aule's
        kernels do not, reported as "host". A compiled graph cannot call back, so there they go to "torch".
        """
        tensors = Tensors(*autocast(query, key, value, mask))
        options = Options(scale=None if scale is None else float(scale))
        layer = NO_LAYER if may_quantise else _NO_INT8
        if torch.compiler.is_compiling():
            return attend(tensors, options, layer)[0]
        try:
            return dispatch(tensors, options, layer, replaced)[0]
        except InputError as error:
            if replaced is None:
                raise
            call = Call("host", "replaced", "arguments that Aule does not take", (str(error),))
        out = replaced()  # the host's own attention may be more lenient, and has its own errors if not
        count(call)
        return out
