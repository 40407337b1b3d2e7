"""The two ways to put a diffusers model on Aule."""

import pytest

import aule_kernels as aule


def by_processor(model, **settings):
    model.set_attn_processor(aule.AuleProcessor(**settings))


both_ways = pytest.mark.parametrize("switch", [by_processor, aule.enable], ids=["processor", "enable"])
