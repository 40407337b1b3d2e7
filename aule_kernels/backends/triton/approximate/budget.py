"""For `max_error`: how many groups of keys each head keeps. The search is the plain definition's, on our own kernel."""

import torch
from torch import Tensor

from aule_kernels.backends.sparse.budget import SAMPLED_ROWS, Sample
from aule_kernels.backends.triton.approximate import sampled_attention
from aule_kernels.backends.triton.approximate.geometry import Geometry, sorted_operands
from aule_kernels.backends.triton.approximate.sampled_attention import Sampled
from aule_kernels.backends.triton.mode import ORDER, Aids
from aule_kernels.backends.triton.runtime.arguments import FLOATS, INTEGERS, constants
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.triton.runtime.launch import Launch
from aule_kernels.backends.triton.runtime.program import Program
from aule_kernels.core.problem import Problem, Tensors

ROWS = 64  # of the sample, for one thread block
PARTS = 16  # of the keys, so that a dozen heads fill a card


def program(problem: Problem, geometry: Geometry, card: Card) -> Program:
    query, key, value = sorted_operands(problem, geometry)
    arguments = {
        "Query": query.pointer,
        "Key": key.pointer,
        "Value": value.pointer,
        "KeyBias": geometry.mode.aids.key_bias,
        "sampled": Sampled(ORDER, INTEGERS, INTEGERS),
        "Parts": FLOATS,
        "Lses": FLOATS,
        "query_layout": query.layout,
        "key_layout": key.layout,
        "value_layout": value.layout,
        "scale": float(problem.scale),
        **{name: getattr(problem, name) for name in ("heads", "group", "queries")},
        **{name: getattr(geometry, name) for name in ("groups", "leftover", "front")},
        **constants(DIM=key.shape[3], DEPTH=key.depth, VALUE_DIM=value.shape[3], VALUE_DEPTH=value.depth),
        **constants(SAMPLED=SAMPLED_ROWS, ROWS=ROWS, KEY_GROUP=geometry.key_group, PARTS=PARTS),
        **constants(INTERPRETED=card.is_interpreter),
    }
    blocks = problem.batch * problem.heads * PARTS * SAMPLED_ROWS // ROWS
    return Program(
        sampled_attention.attend_to_sample, blocks, arguments, {"num_warps": 4, "num_stages": 1 if card.is_amd else 3}
    )


def kept_groups(launch: Launch, sample: Sample, tensors: Tensors, aids: Aids, depth: int, max_error: float) -> Tensor:
    """`tensors` are the sorted ones, and `depth` is their values'. Heads are counted over the batch."""
    lses = sample.chances.new_empty(len(sample.rows), PARTS, SAMPLED_ROWS, 1)
    parts = lses.new_empty(*lses.shape[:3], depth)

    def attend(kept: Tensor) -> Tensor:
        launch(
            Query=tensors.query,
            Key=tensors.key,
            Value=tensors.value,
            KeyBias=aids.key_bias,
            sampled=Sampled(sample.rows, sample.ranks, kept),
            Parts=parts,
            Lses=lses,
        )
        return torch.sum(parts * lses.softmax(1), 1)

    return sample.fewest_kept(attend, max_error)
