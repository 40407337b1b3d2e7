"""Which calls each kernel refuses, and in which words. It is written from docs/backends.md, not from the kernels."""

import torch

HALVES = (torch.float16, torch.bfloat16)


def _width(problem):
    return max(problem.head_dim, problem.value_dim)


def _dtype(problem, dtypes):
    return {f"{str(problem.dtype).removeprefix('torch.')} is not supported": problem.dtype not in dtypes}


def _widest(problem, limit):
    return {f"head_dim {_width(problem)} is above {limit}": _width(problem) > limit}


def _no_extras(problem):
    return {f"no support for {extra}": True for extra in problem.extras}


def _fixed_mask(problem):
    return {"the mask needs a gradient": problem.mask and problem.mask.needs_grad}


def _inference_only(problem):
    return {"it is inference-only, and this call needs gradients": problem.needs_grad}


def _suits_tma(problem):
    per_key = (problem.batch, problem.kv_heads, problem.keys)
    operands = (
        (problem.out_shape[:3], problem.query_strides),
        (per_key, problem.key_strides),
        (per_key, problem.value_strides),
        (problem.out_shape[:3], problem.out_strides),
    )
    steps = [step for sizes, strides in operands for size, step in zip(sizes, strides, strict=False) if size > 1]
    dense = all(strides[3] == 1 for _, strides in operands)
    return problem.aligned and dense and all(step and step % 8 == 0 for step in steps)


def portable(problem):
    too_wide_to_train = problem.needs_grad and _width(problem) > 256
    return {
        **_dtype(problem, (*HALVES, torch.float32)),
        **_widest(problem, 512),
        **_fixed_mask(problem),
        f"head_dim {_width(problem)} is above 256, the limit for gradients": too_wide_to_train,
    }


def hopper(problem):
    odd = problem.head_dim % 8 or problem.value_dim % 8
    return {
        **portable(problem),
        **_dtype(problem, HALVES),
        **_no_extras(problem),
        "head_dim is not a multiple of 8": odd,
        "TMA needs rows that are dense and aligned to 16 bytes": not odd and not _suits_tma(problem),
        "the mask is not dense along the keys": problem.mask and problem.keys > 1 and problem.mask.strides[3] != 1,
        "it takes a mask or causality, not both": problem.mask and problem.causal,
    }


def fp16_sums(problem):
    return {
        **_dtype(problem, HALVES),
        **_widest(problem, 128),
        **_no_extras(problem),
        **_inference_only(problem),
        "it does not return the log-sum-exp": problem.needs_lse,
        "it needs a positive scale": problem.scale <= 0,
    }


def scalar(problem):
    if _width(problem) > 512:  # the back end's own limit, as the tests set it
        return {f"head_dim {_width(problem)} is above vulkan_max_head_dim (512)": True}
    return _dtype(problem, (*HALVES, torch.float32)) | _no_extras(problem) | _inference_only(problem)


def matrix(problem):
    coarse = "it sums rounded weights, which is right for the output and coarse for the log-sum-exp"
    return scalar(problem) | {coarse: problem.needs_lse and _width(problem) <= 512}


def numpy(problem):
    return _dtype(problem, (*HALVES, torch.float32)) | _fixed_mask(problem)


def tiles(problem):
    return {}


def half_tiles(problem):
    coarse = {"its log-sum-exp would be coarse": problem.needs_lse}
    return _dtype(problem, HALVES) | _no_extras(problem) | _inference_only(problem) | coarse


def sdpa(problem):
    mask, trains = problem.mask, problem.needs_grad
    half_on_cpu = problem.dtype in HALVES and problem.device.type == "cpu"
    return {
        **_no_extras(problem),
        "it does not return the log-sum-exp": problem.needs_lse,
        "it aligns causal masks top-left": problem.causal and problem.bottom_right and problem.queries != problem.keys,
        "it takes a mask or causality, not both": problem.causal and mask,
        "it would round the mask": mask and mask.dtype not in (torch.bool, problem.dtype),
        "its gradients vary between runs": trains and problem.deterministic,
        "its 16-bit gradients on the CPU are coarse": trains and half_on_cpu,
        "it needs a positive scale": problem.scale <= 0,
        "its gradients go wrong under very negative masks": trains and mask and mask.dtype != torch.bool,
    }


RULES = {rule.__name__: rule for rule in (portable, hopper, fp16_sums, scalar, matrix, numpy, tiles, sdpa)}


def expected_refusals(kernel, problem):
    rule = half_tiles if kernel.detail == "16-bit" else RULES[kernel.name]
    return {reason for reason, holds in rule(problem).items() if holds}
