"""Running another card's code on the one that is present."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager


def reassembled(compiled: Any, arch: str) -> bytes:
    """A cubin of its PTX for `arch`, from the assembler that its own card would use. Triton's cache keeps it."""
    cache, name = get_cache_manager(compiled.hash), f"{arch}.cubin"
    if not cache.has_file(name):
        with tempfile.TemporaryDirectory() as folder:
            ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, name)
            ptx.write_text(compiled.asm["ptx"])
            command = [triton.knobs.nvidia.ptxas.path, f"--gpu-name=sm_{arch[2:]}", "--fmad=false", ptx, "-o", cubin]
            subprocess.run(command, check=True, capture_output=True)
            cache.put(cubin.read_bytes(), name)
    return Path(cache.get_file(name)).read_bytes()
