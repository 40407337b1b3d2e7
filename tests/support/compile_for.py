"""Compile our tile choices for a card that is not here, and print what each one needs.

python compile_for.py ARCH [--full]. A process of its own: the tests' Triton is in interpreter mode.
"""

import itertools
import json
import re
import sys

import torch
import triton

from aule_kernels.backends.triton import HOPPER, PORTABLE
from aule_kernels.backends.triton.approximate import geometry, grouping, int8, sparse
from aule_kernels.backends.triton.kv_cache import plan as kv_cache_plan
from aule_kernels.backends.triton.mode import COARSE_LENGTH, Mode
from aule_kernels.backends.triton.portable import plan
from aule_kernels.backends.triton.prologue import plan as prologue_plan
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.launch import check_parameters
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors, describe_cached
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.prologue import Recipe, Stream
from aule_kernels.core.settings import Settings

MATRIX_INSTRUCTION = re.compile(r"mma\.sync|wgmma|v_mfma|v_wmma")
# Cards share their fp32 tiles, which on wide heads compile slowly. If they fit these, they fit.
LEAST_SHARED_MEMORY = ("sm86", "sm90", "gfx942")
card, full = Card(sys.argv[1], processors=132), "--full" in sys.argv


def problem(dtype, head_dim, keys=4096, mask=None, training=False, **options):
    query, key = (torch.empty(2, n, 8, head_dim, dtype=dtype, device="meta").transpose(1, 2) for n in (4096, keys))
    masks = {
        "rows": torch.empty(4096, keys, dtype=dtype, device="meta"),
        "bool rows": torch.empty(4096, keys, dtype=torch.bool, device="meta"),
        "keys": torch.empty(2, 1, 1, keys, dtype=torch.bool, device="meta"),
    }
    tensors = Tensors(query, key, key, masks.get(mask))
    if options.get("dropout_p"):  # every other extra as well
        starts = torch.empty(2, dtype=torch.int32, device="meta")
        tensors = tensors._replace(slopes=torch.empty(8, device="meta"), query_starts=starts, key_starts=starts)
    return describe(tensors, Options(**options), training)


def portable_programs():
    """Each distinct tile of each kernel once, on its widest head; with --full, on every head size in fp16."""
    seen = set()
    kinds = [{}, {"keys": 77}, {"mask": "rows"}]
    dtypes = [torch.float16, torch.float32, torch.bfloat16]
    for dtype, head_dim, kind, kernel in itertools.product(dtypes, [512, 256, 128, 64], kinds, plan.PROGRAMS):
        if kernel == "forward" or head_dim <= 256:
            kind = kind | {"causal": kernel == "key_grad" and head_dim == 128}
            call = problem(dtype, head_dim, training=kernel != "forward", **kind)
            tile = plan.choose_tile(kernel, call, card)
            key = (kernel, tile, dtype.itemsize, *((dtype, dtype == torch.float16 and head_dim) if full else ()))
            if key not in seen:
                seen.add(key)
                if dtype == torch.float32 and not full and card.arch not in LEAST_SHARED_MEMORY:
                    call = problem(dtype, 16, training=kernel != "forward", **kind)
                yield f"{kernel} {tile} {call}", dtype, plan.PROGRAMS[kernel](call, card, tile)
    if card.is_hopper:
        for changes in ({"value_dim": 32}, {"key_strides": (2**22, 128, 1024, 2)}):
            call = problem(torch.float16, 64, training=True)._replace(**changes)
            for kernel, build in plan.PROGRAMS.items():
                yield f"{kernel} {changes}", call.dtype, build(call, card, plan.choose_tile(kernel, call, card))
    for mask in ("bool rows", "keys"):
        main, lister = plan.programs(problem(torch.float16, 128, mask=mask), card, Mode())
        yield from ((f"listed {mask}", torch.float16, main), (f"the list of {mask}", torch.float32, lister))
    yield "the check of cu_seqlens", torch.float32, plan.validation_program(call._replace(sequences=9))
    extras = problem(torch.float16, 64, training=True, window_left=9, softcap=5.0, dropout_p=0.1, bottom_right=True)
    extras = extras._replace(mask=problem(torch.float16, 64, mask="keys").mask)
    for kernel, build in plan.PROGRAMS.items() if full or card.is_hopper else ():
        yield f"{kernel} {extras}", torch.float16, build(extras, card, plan.choose_tile(kernel, extras, card))


def hopper_programs():
    from aule_kernels.backends.triton.hopper.plan import make_plan

    calls = [problem(torch.float16, 64, causal=True), problem(torch.bfloat16, 128, mask="keys", return_lse=True)]
    calls += [problem(torch.bfloat16, 512)]
    calls += [problem(torch.float16, width, mask=mask) for width in (64, 128, 256) for mask in (None, "rows")] * full
    for call in calls:
        made = make_plan(call, card)
        yield f"hopper {call}", call.dtype, made.main
        yield from ((f"hopper's pass {call}", torch.float32, each) for each in made.programs[1:] if each)


def hopper_backward_programs():
    from aule_kernels.backends.triton.hopper.backward_plan import make_plan

    for dtype, width, causal in ((torch.float16, 64, False), (torch.bfloat16, 128, True)):
        call = problem(dtype, width, training=True, causal=causal, return_lse=causal)
        made = make_plan(call, card)
        yield f"hopper's backward {call}", call.dtype, made.main
        yield from ((f"hopper's pass {call}", torch.float32, each) for each in (made.begin, made.finish))


def sparse_programs(call, quantised, masked, adaptive=False):
    settings = Settings(sparsity=0.8, max_error=0.1 * adaptive)
    for kernel in [PORTABLE] + [HOPPER] * card.is_hopper:
        layout = geometry.Geometry.of(call, settings, kernel.list_rows)._replace(masked=masked)
        inner, mode = geometry.listed(call, layout), layout.mode
        if quantised and kernel is PORTABLE:
            yield from (("a pass", torch.float32, each) for each in int8.programs(inner, mode, layout.key_group))
            inner, mode = int8.quantised(inner), mode._replace(int8=True)
        passes = sparse.programs(call, layout, card)
        yield from (
            (each.kernel.__name__, call.dtype if each is passes.weigh else torch.float32, each)
            for each in passes
            if each
        )
        yield (
            f"{kernel.name} {layout}",
            call.dtype,
            kernel.dense(call, settings).programs(inner, card, mode)[0],
        )


def approximate_programs():
    call = problem(torch.bfloat16, 128)
    sample, *stages = (stage[0] for stage in grouping.programs(call, card))
    yield from ((each.kernel.__name__, call.dtype, each) for each in stages)
    yield from (("a pass", torch.float32, each) for each in (sample, *int8.programs(call, Mode())))
    for each in [call] + [problem(torch.float16, 40, mask="keys")] * full:
        for kernel in [PORTABLE] + [HOPPER] * card.is_hopper:
            yield (
                f"{kernel.name} int8",
                each.dtype,
                kernel.dense(each, Settings()).programs(int8.quantised(each), card, Mode(int8=True))[0],
            )
    yield from sparse_programs(problem(torch.bfloat16, 128, COARSE_LENGTH), quantised=False, masked=False)
    yield from sparse_programs(call, quantised=True, masked=True, adaptive=True)
    if full:
        yield from sparse_programs(problem(torch.float16, 40), quantised=False, masked=False)
        yield from sparse_programs(problem(torch.float16, 128, COARSE_LENGTH), quantised=True, masked=True)


def kv_cache_programs():
    def empty(*shape, dtype=torch.int32):
        return torch.empty(shape, dtype=dtype, device="meta")

    for dtype, head_dim, queries in [(torch.bfloat16, 128, 1)] + [
        (torch.float16, 80, 9),
        (torch.float32, 256, 1),
    ] * full:
        q, new, cache = (empty(*shape, head_dim, dtype=dtype) for shape in ((8, queries, 32), (8, 1, 8), (256, 256, 8)))
        table, paged = empty(8192, 32, dtype=dtype), queries == 1
        call = CacheTensors(
            q, cache, cache, new, new, table, table, empty(8), block_table=empty(8, 32) if paged else None
        )
        options = CacheOptions(Options(bottom_right=True))
        if not paged:
            call = call._replace(
                cache_batch_idx=empty(8), cache_leftpad=empty(8), alibi_slopes=empty(32, dtype=torch.float32)
            )
            options = CacheOptions(Options(True, None, 99, softcap=9.0, bottom_right=True, return_lse=True), False, 2)
        made = kv_cache_plan.make_plan(call, options, describe_cached(call, options), card)
        yield f"KV cache, {dtype} {head_dim}", dtype, made.main
        yield from (("a KV cache's pass", torch.float32, each) for each in (made.validate, made.append, made.merge))


def prologue_programs():
    rows, weight, table = (torch.empty(*shape, device="meta") for shape in ((2, 99, 24, 128), (128,), (1, 99, 1, 128)))
    cases = [(Stream(rows.bfloat16(), weight.bfloat16(), None, table, table), Recipe(1e-6, per_column=True))]
    if full:
        wide, pairs = rows[0, 0].flatten(), rows[..., :48:2]
        cases += [(Stream(rows.half(), wide, wide, pairs, pairs), Recipe(1e-6, True, True, interleaved=False))]
        cases += [(Stream(rows[..., :80], cos=pairs, sin=pairs), Recipe()), (Stream(rows), Recipe(1e-6))]
        cases += [
            (Stream(rows, None, None, *[pairs] * 4), Recipe(interleaved=each, signs=(1, 1))) for each in (False, True)
        ]
    for stream, recipe in cases:
        yield f"prologue {recipe}", torch.float32, prologue_plan.make_program(stream, recipe, stream.rows, 0, card)


results = []
families = [hopper_programs(), hopper_backward_programs()] * card.is_hopper
families += [portable_programs(), approximate_programs(), kv_cache_programs(), prologue_programs()] * (
    "--hopper" not in sys.argv
)
for name, dtype, program in itertools.chain(*families):
    compiled = program.compile(card)
    if not card.is_amd:
        check_parameters(compiled, program.ordered)
    uses_matrices = bool(MATRIX_INSTRUCTION.search(compiled.asm["amdgcn" if card.is_amd else "ptx"]))
    if program.kernel.__module__.split(".")[-2] != "hopper" and "wgmma" in compiled.asm.get("ptx", ""):
        swizzles = set(re.findall(r"swizzlingByteWidth = (\d+)", compiled.asm["ttgir"]))
        assert len(swizzles) == 1, f"ptxas may miscompile {name}: see WITHOUT_WGMMA"
    results.append({"name": name, "shared": compiled.metadata.shared, "matrices": uses_matrices or dtype.itemsize == 4})
print(json.dumps({"triton": triton.__version__, "programs": results}))
