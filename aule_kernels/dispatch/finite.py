"""`check_finite`: where a NaN or an infinity came from."""

import math

from torch import Tensor

from aule_kernels.core.problem import Tensors


def is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def diagnose(tensors: Tensors, recomputed: Tensor) -> str:
    """For a call whose first result was not finite."""
    operands = {"query": tensors.query, "key": tensors.key, "value": tensors.value, "alibi_slopes": tensors.slopes}
    spoilt = [name for name, tensor in operands.items() if tensor is not None and not is_finite(tensor)]
    if (mask := tensors.mask) is not None and mask.is_floating_point() and not (mask < math.inf).all():
        spoilt.append("mask")  # in which -inf is ordinary
    mended = "Recomputed in fp32, it is finite" if is_finite(recomputed) else "In fp32 it is still not finite"
    if spoilt:
        return f"Its inputs were already non-finite ({', '.join(spoilt)}), so the cause lies before it. {mended}."
    return f"Its inputs were finite, so this attention is the cause. {mended}."
