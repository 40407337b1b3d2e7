"""Nodes that only the tests' ComfyUI has."""

import sys
from pathlib import Path

import folder_paths
import torch


class WideConditioning:
    """For Wan, whose text encoder is too large to have here."""

    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        return ([[torch.randn(1, 16, 4096, generator=torch.Generator().manual_seed(0)), {}]],)


class Probe:
    """Returns a latent's or an image's values, and how many calls Aule's kernels have run since the last probe."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"value": ("*",)}}

    def run(self, value):
        calls, Faults.calls = Faults.calls, 0
        tensor = value["samples"] if isinstance(value, dict) else value
        return {"ui": {"values": tensor.flatten().tolist(), "calls": [calls]}}


class Faults:
    """Counts beneath the product's own report, and can break or stall the kernel that runs."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    calls, fault = 0, "none"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "fault": (["none", "wrong", "nan", "stall", "error"],)}}

    def run(self, model, fault):
        def around(executor, *args, **kwargs):
            assert fault != "error", "a broken sampler"
            Faults.fault = fault
            try:
                return executor(*args, **kwargs)
            finally:
                Faults.fault = "none"

        model = model.clone()
        model.add_wrapper_with_key("outer_sample", "faults", around)
        return (model,)


def halving_attention(func, *args, **kwargs):
    return func(*args, **kwargs) / 2


def own_attention(func, q, *args, **kwargs):
    return torch.zeros(q.shape[0], q.shape[2], q.shape[1] * q.shape[3])


def plain_attention_in(mode):
    def attention_override_sage(func, *args, **kwargs):
        return mode and func(*args, **kwargs)

    return attention_override_sage


class ForeignOverride:
    """Another pack's attention."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "kind": ("STRING",)}}

    def run(self, model, kind):
        override = {"halving": halving_attention, "own": own_attention}.get(kind) or plain_attention_in(kind)
        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = override
        return (model,)


class ReplacedCrossAttention:
    """As IP-Adapter replaces it: with ComfyUI's attention function, and without the hook."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        from comfy.ldm.modules.attention import optimized_attention

        model = model.clone()
        for block in (("input", 1), ("input", 3), ("middle", 0)):
            model.set_model_attn2_replace(lambda q, k, v, extra: optimized_attention(q, k, v, extra["n_heads"]), *block)
        return (model,)


class WrapperSampler:
    """A pack with a model of its own, which is no MODEL, and calls torch's SDPA."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"seed": ("INT",)}}

    def run(self, seed):
        tokens = torch.randn(1, 2, 64, 16, generator=torch.Generator().manual_seed(0))
        for _ in range(3):
            tokens = torch.nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return ({"samples": tokens},)


class CompileModel:
    """TorchCompileModel, guard filter and all, on a back end that needs no C++ compiler."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def run(self, model):
        from comfy_api.torch_helpers import set_torch_compile_wrapper
        from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

        model = model.clone(disable_dynamic=True)
        options = {"guard_filter_fn": skip_torch_compile_dict}
        set_torch_compile_wrapper(model, backend=lambda graph, inputs, **_: graph.forward, options=options)
        return (model,)


class Instrument:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        route = sys.modules["aule_kernels.dispatch.hot_path"].Route
        forward = route.forward

        def counted(self, tensors):
            Faults.calls += 1
            if Faults.fault == "stall":  # minutes of work in one call
                Path(folder_paths.get_input_directory(), "stalled").touch()
                huge = torch.zeros(1, 64, 2**17, 8)
                sys.modules["aule_kernels.backends.cpu"].forward(*_described(huge))
            out, lse = forward(self, tensors)
            if Faults.fault == "nan" and self.choice.backend == "cpu":
                out[0, 0, 0, 0] = torch.nan
            return (out.roll(1, 2) * 0.9 if Faults.fault == "wrong" else out), lse

        route.forward = counted
        return ()


def _described(tensor):
    problem = sys.modules["aule_kernels.core.problem"]
    tensors = problem.Tensors(tensor, tensor, tensor)
    return problem.describe(tensors, problem.Options(), False), tensors


NODE_CLASS_MAPPINGS = {
    node.__name__: node
    for node in (
        WideConditioning,
        Probe,
        Faults,
        ForeignOverride,
        ReplacedCrossAttention,
        WrapperSampler,
        CompileModel,
        Instrument,
    )
}
