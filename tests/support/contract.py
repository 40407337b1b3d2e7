"""Run a call on one pinned kernel, and hold it to the tolerance."""

import contextlib
import dataclasses
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch.nn.attention import SDPBackend, sdpa_kernel

import aule_kernels as aule
from aule_kernels.backends import cpu, triton, vulkan
from aule_kernels.backends import torch as torch_backend
from aule_kernels.backends.base import Kernel
from aule_kernels.backends.cpu import fixed_max
from aule_kernels.backends.torch import tiles
from aule_kernels.backends.triton import kernels, tuning
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.core import dropout, tolerance
from aule_kernels.core.problem import Options, Tensors, describe, dtype_name, needs_grad
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.tolerance import largest_error, rounding_step
from aule_kernels.dispatch import hot_path, routing
from support.refusals import expected_refusals

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
CARD = card_of(torch.device(DEVICE, 0))
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    kernel: Kernel
    device: str
    turing: bool = False  # torch may use only the SDPA kernels that Turing has
    avx512: bool = False  # NumPy takes its AVX-512 recipe, on any processor

    def __str__(self):
        return (
            "-".join(filter(None, (self.backend, self.kernel.name, self.kernel.detail, self.device)))
            + "-turing" * self.turing
            + "-avx512" * self.avx512
        )

    @property
    def fused(self):
        return self.kernel is torch_backend.FUSED

    @property
    def dtypes(self):
        return [dtype for dtype in DTYPES if dtype in self.kernel.dtypes]

    @property
    def slow(self):
        """Interpreted, or on a software driver."""
        return not GPU and self.backend in ("triton", "vulkan")

    @contextlib.contextmanager
    def pinned(self, **settings):
        hot_path.forget_routes()
        settings = {"backend": self.backend, "fallback": False, "vulkan_max_head_dim": 512} | settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(routing.BACKENDS[self.backend], "kernels", lambda *_: (self.kernel,)))
            stack.enter_context(mock.patch.object(type(self.kernel), "rivals", Kernel.rivals))
            if self.turing:
                stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
            if self.avx512:
                recipe = fixed_max.Recipe(panels=True, base_two=True)
                stack.enter_context(mock.patch.object(fixed_max, "_recipe", lambda: recipe))
            yield stack.enter_context(aule.configure(**settings))
        hot_path.forget_routes()

    def moved(self, tensors):
        return Tensors(*(t if t is None or t.device.type == self.device else t.to(self.device) for t in tensors))

    def run(self, tensors, options):
        """Where it must refuse, check that it does, in the right words, and return the fallback's result."""
        tensors = self.moved(tensors)
        problem = describe(tensors, options, needs_grad(tensors))
        with self.pinned() as settings:
            refusals = routing.BACKENDS[self.backend].refusals(problem, settings)
            refusals = refusals or self.kernel.refusals(problem, settings)
            assert set(refusals) == expected_refusals(self.kernel, problem)
            if refusals:
                with pytest.raises(aule.AuleError) as refusal:
                    hot_path.dispatch(tensors, options)
                assert all(reason in str(refusal.value) for reason in refusals)
            else:
                with aule.record() as report:
                    result = hot_path.dispatch(tensors, options)
                assert report.kernels == ({} if problem.empty else {f"{self.backend}/{self.kernel.name}": 1})
                return result
        with aule.configure(backend=self.backend), aule.record() as report:
            result = hot_path.dispatch(tensors, options)
        assert sum(report.calls.values()) == (not problem.empty)
        return result


def target_param(target, *values):
    # The software Vulkan driver has no bfloat16 matrices.
    needs_gpu = target.device == "cuda" or (target is MATRIX and torch.bfloat16 in values)
    name = "-".join([str(target), *map(dtype_name, values)])
    return pytest.param(target, *values, id=name, marks=[pytest.mark.gpu] * needs_gpu)


def racing(kind, tiles_of, place, name=""):
    """A kernel that takes, for each call, the tile at this `place` among those that would race for it."""

    class Racing(kind):
        def _for(self, problem):
            return kind((tiles_of(problem) or [None])[place])

        def prepare(self, problem, settings):
            return self._for(problem).prepare(problem, settings)

        def programs(self, problem, settings):
            return self._for(problem).programs(problem, settings)

    kernel = Racing()
    kernel.detail = name
    return Target("triton", kernel, DEVICE)


def _held_tiles(problem):
    return tuning.portable_tiles(problem, CARD, False) if tuning.has_variants(problem) else []


FP16_SUMS = racing(kernels.Fp16SumsKernel, lambda problem: tuning.fp16_tiles(problem, False), 0)
FP16_SUMS_LAST = racing(kernels.Fp16SumsKernel, lambda problem: tuning.fp16_tiles(problem, False), -1, "last")
PORTABLE_HELD = racing(kernels.PortableKernel, _held_tiles, 0, "held")
INT8_FP16_SUMS = racing(kernels.Fp16SumsKernel, lambda problem: tuning.span_tiles(problem, False), 0, "int8")
INT8_VALUES = racing(kernels.Int8ValuesKernel, lambda problem: tuning.int8_tiles(problem, CARD, False), 0)
INT8_VALUES_LAST = racing(kernels.Int8ValuesKernel, lambda problem: tuning.int8_tiles(problem, CARD, False), -1, "last")
HOPPER = Target("triton", triton.HOPPER, "cuda")
PORTABLE = Target("triton", triton.PORTABLE, DEVICE)
NUMPY = Target("cpu", cpu.NUMPY, "cpu")
AVX512 = Target("cpu", cpu.NUMPY, "cpu", avx512=True)
TILES = Target("torch", torch_backend.TILES, DEVICE)
HALF_TILES = Target("torch", tiles.HALF_TILES, DEVICE)
FUSED = Target("torch", torch_backend.FUSED, DEVICE)
MATRIX = Target("vulkan", vulkan.MATRIX, DEVICE)
SCALAR = Target("vulkan", vulkan.SCALAR, DEVICE)
TURING = Target("torch", torch_backend.FUSED, "cuda", turing=True)
TARGETS = [HOPPER, PORTABLE, MATRIX, SCALAR, NUMPY, AVX512, TILES, HALF_TILES, FUSED, TURING]
if GPU and not CARD.is_hopper:
    TARGETS.remove(HOPPER)
# The GeForce kernels run where they would race, which includes a stand-in, and in the interpreter.
GEFORCE = [FP16_SUMS, FP16_SUMS_LAST][: 1 + GPU] if CARD.gains_from_fp16_sums or not GPU else []
GEFORCE_INT8 = [INT8_FP16_SUMS, INT8_VALUES_LAST][: 1 + GPU] * bool(GEFORCE) + [INT8_VALUES] * (
    bool(GEFORCE) or CARD.gains_from_int8_values
)
TARGETS += GEFORCE


def every_pair(targets):
    """Each target, in each of its dtypes."""
    pairs = [target_param(target, dtype) for target in targets for dtype in target.dtypes]
    return pytest.mark.parametrize(("target", "dtype"), pairs)


every_target = pytest.mark.parametrize("target", [target_param(target) for target in TARGETS])
every_target_and_dtype = every_pair(TARGETS)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def inputs(dtype, queries, keys, head_dim=64, *, batch=1, heads=1, kv_heads=None, value_dim=None):
    """Unit-normal, and laid out as models pass them."""
    sizes = (
        (queries, heads, head_dim),
        (keys, kv_heads or heads, head_dim),
        (keys, kv_heads or heads, value_dim or head_dim),
    )
    return Tensors(*(normal(batch, *size, dtype=dtype).transpose(1, 2) for size in sizes))


def with_dropout(tensors):
    return tensors._replace(seed=dropout.draw_seed(tensors.query.device))


def assert_within(got, want, limit):
    """`limit` is a number, or a tensor that broadcasts."""
    assert got.shape == want.shape
    error, limit = (got.detach().to(want.device).double() - want.detach()).abs(), torch.as_tensor(limit).to(want.device)
    assert (error <= limit).all(), f"error {largest_error(got, want):.2e}, {(error / limit).max():.3g} times the limit"


def assert_matches_reference(result, tensors, options):
    out, lse = result
    tensors = Tensors(*(t if t is None else t.detach().to(DEVICE) for t in tensors))
    want, want_lse = reference_attention(tensors, options)
    assert out.dtype == tensors.query.dtype
    if out.dtype == torch.float32:
        assert_within(out, want, tolerance.fp32_limit(tensors, options))
    else:
        assert_within(out, want, tolerance.half_limit(want, reference_attention(tensors, options, out.dtype)[0]))
    if options.return_lse:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.to(DEVICE).double(), want_lse, rtol=1e-5, atol=1e-4)


def check(target, tensors, **options):
    options = Options(**options)
    result = target.run(tensors, options)
    assert_matches_reference(result, tensors, options)
    return result[0]


def check_gradients(target, tensors, out_grad=None, **options):
    options = Options(**options)
    tensors = target.moved(tensors)
    learned = 4 if tensors.mask is not None and tensors.mask.requires_grad else 3
    if out_grad is None:
        out_grad = normal(*tensors.query.shape[:3], tensors.value.shape[3], dtype=tensors.query.dtype).to(target.device)
    lse_grad = normal(*tensors.query.shape[:3]).to(target.device)

    def differentiate(attend, dtype=None):
        leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors[:learned]]
        out, lse = attend(Tensors(*leaves, *tensors[learned:]))
        count = 1 + options.return_lse
        upstream = (out_grad.to(out.dtype), lse_grad)[:count]
        return out, *torch.autograd.grad((out, lse)[:count], leaves, upstream)

    got = differentiate(lambda leaves: target.run(leaves, options))
    want = differentiate(lambda leaves: reference_attention(leaves, options), torch.float64)
    dtype = tensors.query.dtype
    if dtype == torch.float32:
        limits = tolerance.fp32_gradient_limits(tensors, options, out_grad, lse_grad if options.return_lse else None)
        limits = [tolerance.fp32_limit(tensors, options), *limits]
    else:
        plain = differentiate(lambda leaves: reference_attention(leaves, options, dtype))
        limits = map(tolerance.half_limit, want, plain, (2, 3, 3, 3, 3))
        limits = [max(limit, rounding_step(want[0], dtype)) for limit in limits]
    for ours, true, limit in zip(got, want, limits, strict=False):
        assert ours.dtype == dtype
        assert_within(ours, true, limit)


def for_examples(count, test):
    """Run `test(draw)` on `count` seeded examples. A failing one is shrunk."""

    @hypothesis.settings(max_examples=count)
    @hypothesis.given(strategies.data())
    def run(data):
        torch.manual_seed(data.draw(strategies.integers(0, 999), label="seed"))
        test(data.draw)

    run()


def one_of(*choices):
    return strategies.sampled_from(choices)


def between(low, high):
    return strategies.integers(low, high)


def clustered(dtype, length, heads=1, kv_heads=1, head_dim=64, text=0):
    """Tokens of a few kinds, shuffled. Each attends mostly to its own kind; `text` of them form one more."""
    kinds = torch.randint(8, (length,))
    kinds[:text] = 8
    centres = torch.randn(3, 9, head_dim)
    centres[1] = centres[0]
    sizes = (heads, kv_heads, kv_heads)
    return Tensors(
        *(
            (centre[kinds] * 0.8 + normal(1, n, length, head_dim) * 0.3).to(dtype)
            for centre, n in zip(centres, sizes, strict=True)
        )
    )


def easy_and_hard_heads(length):
    """One that can be very sparse, and one of noise, which cannot."""
    heads = zip(clustered(torch.float16, length)[:3], inputs(torch.float16, length, length)[:3], strict=True)
    return Tensors(*(torch.cat(pair, 1) for pair in heads))


def errors_by_head(got, tensors, **options):
    want = reference_attention(tensors, Options(**options))[0]
    return ((got.cpu() - want).norm(dim=(2, 3)) / want.norm(dim=(2, 3))).flatten()
