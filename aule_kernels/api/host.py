"""The entry point for a program, such as ComfyUI, that hands its attention to Aule."""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from aule_kernels.api.sdpa import autocast
from aule_kernels.backends.torch.switches import sound_gradients
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.report import Call
from aule_kernels.core.scope import count, current_scope, entered
from aule_kernels.core.settings import Settings, insisting_on, make_layer, with_role
from aule_kernels.dispatch import gate
from aule_kernels.dispatch.graph.ops import attend, attend_past_gate, in_graph
from aule_kernels.dispatch.hot_path import dispatch
from aule_kernels.dispatch.trials import HostAttention, Replaced
from aule_kernels.platform.clock import timed

# By `may_quantise`, and then by `fp32_scores`.
_DEMANDS = (
    (insisting_on(precision="exact"), insisting_on(precision="exact", fp32_scores=True)),
    (insisting_on(), insisting_on(fp32_scores=True)),
)


class Host:
    """A host's settings and cancel check. `configure` overrides these settings.

    Enter `running()` around the model, outside any compiled region, and call `attention` inside it.
    A compiled graph then holds no settings, so they can change without a recompile.
    `cancel` runs between the pieces of a long call, and whatever it raises reaches the caller.
    """

    timed = staticmethod(timed)

    def __init__(self, *, cancel: Callable[[], object] | None = None, **settings: object) -> None:
        self._layer = make_layer(settings)
        self._cancel = cancel

    @property
    def settings(self) -> Settings:
        """As they are asked for, whatever the step."""
        return current_scope()._replace(hosted=self._layer, step=None).settings()

    @contextlib.contextmanager
    def running(self, progress: float | None = None) -> Iterator[Settings]:
        """`progress` is the share of the denoising run that is done. `approximate_range` is compared with it."""
        # An exact host that names no step leaves alone the calls that ask for int8 themselves, as SageAttention's do.
        layer = with_role(self._layer) if progress is not None or self.settings.approximations else self._layer
        with entered(hosted=layer, cancel=self._cancel, progress=progress, step=None) as scope:
            yield scope.with_step().settings()

    @staticmethod
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        may_quantise: bool = True,
        replaced: HostAttention | None = None,
        replaced_name: str = "replaced",
        fp32_scores: bool = False,
    ) -> Tensor:
        """Attention over (batch, heads, length, head_dim), never causal.

        `replaced(query, key, value, mask)` is the host's own attention, in this layout and with this scale. It takes
        the calls that Aule's kernels do not, or are slower at, reported as "host". To be timed it is given a slice
        of a call, and its time is remembered under `replaced_name`. A compiled graph cannot call back, so there
        those calls go to "torch".
        """
        tensors = Tensors(*autocast(query, key, value, mask))
        options = Options(scale=None if scale is None else float(scale))
        layer = _DEMANDS[bool(may_quantise)][bool(fp32_scores)]
        if replaced is None:
            return attend(tensors, options, layer)[0]
        if reason := gate.objection(query, key, value, mask):
            with sound_gradients(query, key, value, mask):
                out = replaced(query, key, value, mask)
            gate.count_passed_on("host", replaced_name, reason)
            return out
        if in_graph():
            return attend_past_gate(tensors, options, layer)[0]
        try:
            return dispatch(tensors, options, layer, Replaced(replaced_name, replaced))[0]
        except InputError as error:
            call = Call("host", replaced_name, "arguments that Aule does not take", (str(error),))
        with sound_gradients(query, key, value, mask):
            out = replaced(query, key, value, mask)  # which may be more lenient, and has its own errors if not
        count(call)
        return out
