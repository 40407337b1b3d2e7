"""The first-use check of the KV-cache kernels: a small call with the same features, against the definition."""

import dataclasses

import torch
from torch import Tensor

from aule_kernels.backends.triton import kv_cache
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors, attend_by_sequence, describe_cached
from aule_kernels.core.problem import Problem, dtype_name
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch.trials.verdict import CPU, OUTPUT_TOLERANCE, Check, fault_among, key_of, relative_error

_LENGTHS = (203, 77)
_CAPACITY, _MAX_TOKENS, _WINDOW, _SPLITS = 256, 33, 90, 3


@dataclasses.dataclass(frozen=True)
class _Probe:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    queries: int
    page_size: int
    rotary_pairs: int
    given: tuple[str, ...]  # the names of the tensors
    options: CacheOptions

    @classmethod
    def of(cls, call: CacheTensors, options: CacheOptions, problem: Problem) -> "_Probe":
        window = {"window_left": min(problem.left, _WINDOW), "window_right": min(problem.right, _WINDOW)}
        return cls(
            dtype=problem.dtype,
            heads=problem.heads,
            kv_heads=problem.kv_heads,
            head_dim=problem.head_dim,
            queries=min(1 << (problem.queries - 1).bit_length(), _MAX_TOKENS),
            page_size=_CAPACITY if call.block_table is None else call.k_cache.shape[1],
            rotary_pairs=0 if call.rotary_cos is None else call.rotary_cos.shape[1],
            given=tuple(name for name, tensor in call._asdict().items() if tensor is not None),
            options=CacheOptions(options.attention._replace(scale=None, **window), options.interleaved, _SPLITS),  # type: ignore[arg-type]
        )

    def tensors(self, device: torch.device) -> CacheTensors:
        generator, batch, width = torch.Generator().manual_seed(0), len(_LENGTHS), -(-_CAPACITY // self.page_size)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype, device=CPU)

        angles = normal(width * self.page_size, self.rotary_pairs)
        pages = torch.randperm(batch * width, generator=generator, dtype=torch.int32, device=CPU)
        every = {
            "q": normal(batch, self.queries, self.heads, self.head_dim),
            **{f"{name}_cache": normal(len(pages), self.page_size, self.kv_heads, self.head_dim) for name in "kv"},
            **{name: normal(batch, self.queries, self.kv_heads, self.head_dim) for name in "kv"},
            "rotary_cos": angles.cos(),
            "rotary_sin": angles.sin(),
            "cache_seqlens": pages.new_tensor(_LENGTHS),
            "cache_batch_idx": pages,
            "cache_leftpad": pages.new_tensor((0, 5)),
            "block_table": pages.view(batch, width),
            "alibi_slopes": normal(batch, self.heads).float().abs() / 16,
        }
        return CacheTensors(**{name: every[name].to(device) for name in self.given})

    def __str__(self) -> str:
        size = (
            f"{self.heads}/{self.kv_heads} heads of {self.head_dim}, {self.queries} queries, pages of {self.page_size}"
        )
        return f"{size}, {dtype_name(self.dtype)}, {self.rotary_pairs} rotary pairs, {self.given}, {self.options}"


def _fault(probe: _Probe, device: torch.device) -> str | None:
    ours, plain = probe.tensors(device), probe.tensors(CPU)
    out, lse = kv_cache.prepare(ours, probe.options, describe_cached(ours, probe.options))(ours)
    true_out, true_lse = attend_by_sequence(plain, probe.options, reference_attention)
    pairs = {
        "key cache": (ours.k_cache, plain.k_cache),
        "value cache": (ours.v_cache, plain.v_cache),
        "output": (out, true_out),
        "log-sum-exp": (lse, true_lse),
    }
    present = {name: (got, want) for name, (got, want) in pairs.items() if got is not None and want is not None}
    allowed = OUTPUT_TOLERANCE[dtype_name(probe.dtype)]
    return fault_among({name: relative_error(*pair) / allowed for name, pair in present.items()})


def is_passed(call: CacheTensors, options: CacheOptions, problem: Problem, settings: Settings, may_run: bool) -> bool:
    """False if the check is still to come and may not run now. Raises if it has failed."""
    probe = _Probe.of(call, options, problem)
    key = key_of("triton", problem.device, settings, f"{kv_cache.NAME}: {probe}")
    check = Check(key, lambda: _fault(probe, problem.device))
    if check.outcome is None and not may_run:
        return False
    check.require()
    return True
