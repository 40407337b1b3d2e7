"""The package's layers, and what depends on where its files lie."""

import ast
import subprocess
import sys
from pathlib import Path

from support import ROOT

from aule_kernels.platform import child, system


def test_importing_does_nothing():
    code = """
import sys, torch
stock = torch.nn.functional.scaled_dot_product_attention
before = set(sys.modules)
import aule_kernels
assert not (set(sys.modules) - before) & {"triton", "vulkan", "diffusers", "transformers", "rich", "threadpoolctl"}
assert torch.nn.functional.scaled_dot_product_attention is stock and not torch.cuda.is_initialized()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


LAYERS = [
    {"platform"},
    {"core"},
    {"backends"},
    {"dispatch"},
    {"api"},
    {"flash_attn", "sageattention"},
    {"aliases"},
    {"integrations"},
    {"__init__"},
    {"bench"},
    {"cli", "__main__"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "aule_kernels").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts
        for parts in (parts for parts in imports(path) if parts[0] == "aule_kernels"):
            assert depth[[*parts, "__init__"][1]] <= depth[own[1]], (path, parts)
            if own[1] == parts[-len(parts) + 1] == "backends":
                assert parts[2] in (own[2], "base", "fast_modes", "frames", "tiling", "sparse"), (path, parts)
    for path in (ROOT / "comfyui_aule").rglob("*.py"):
        assert all(parts == ["aule_kernels"] for parts in imports(path) if parts[0] == "aule_kernels"), path


def test_the_build_digest_covers_every_kind_of_kernel():
    names = {path.relative_to(ROOT / "aule_kernels/backends").as_posix() for path in system.kernel_sources()}
    assert {"triton/portable/forward.py", "triton/hopper/forward.py", "vulkan/spirv/scalar.spvasm"} <= names


def test_a_child_finds_a_package_that_is_not_on_the_path(monkeypatch):
    """As ComfyUI loads it."""
    monkeypatch.setattr(sys, "path", [each for each in sys.path if Path(each).resolve() != ROOT])
    code = "import importlib.machinery as m; answer = m.PathFinder.find_spec('aule_kernels').origin"
    assert Path(child.run(code, None, 60)) == ROOT / "aule_kernels/__init__.py"
