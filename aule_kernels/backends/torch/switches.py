"""torch picks an SDPA kernel by switches that the whole process shares."""

import contextlib
from collections.abc import Iterator

from torch.backends import cuda

from aule_kernels.platform import forks

# Without it, one thread would put back what another had set.
_lock = forks.lock(reentrant=True)


def _set(cudnn: bool, flash: bool, efficient: bool, unfused: bool) -> None:
    cuda.enable_cudnn_sdp(cudnn)
    cuda.enable_flash_sdp(flash)
    cuda.enable_mem_efficient_sdp(efficient)
    cuda.enable_math_sdp(unfused)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    with _lock:
        cudnn, unfused = cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()
        flash, efficient = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
        # A program that has switched the unfused path off may have left no other kernel for the call.
        stranded = cudnn and not unfused
        _set(False, flash or stranded, efficient or stranded, unfused or stranded)
        try:
            yield
        finally:
            _set(cudnn, flash, efficient, unfused)
