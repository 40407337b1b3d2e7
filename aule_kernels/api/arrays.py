"""NumPy arrays to torch tensors and back, sharing memory wherever torch can."""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aule_kernels.core.errors import InputError


def as_tensor(name: str, given: object) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if not isinstance(given, np.ndarray):
        raise InputError(f"{name} must be a torch tensor or a NumPy array, not {type(given).__name__}.")
    array = given
    if not (array.dtype.isnative and array.flags.aligned) or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # NumPy has no bfloat16 of its own; ml_dtypes adds one that torch does not know.
    is_bfloat16 = array.dtype.name == "bfloat16"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
    except TypeError:
        raise InputError(f"{name} must hold numbers, not {array.dtype}.") from None
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def as_array(tensor: Tensor, like: NDArray[Any]) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(like.dtype)
    return tensor.detach().numpy()
