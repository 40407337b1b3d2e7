"""A denoiser with every kind of state that Aule puts on a model. It has no diffusers class, whose pickles age."""

import torch
from torch import nn


class Processor:
    def __call__(self, attn, tokens):
        return nn.functional.scaled_dot_product_attention(tokens * attn.gain, tokens, tokens)


class ProcessedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.processor = 0.5, Processor()

    def forward(self, tokens):
        return self.processor(self, tokens)


class DirectAttention(nn.Module):
    def forward(self, tokens):
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens)


class Denoiser(nn.Module):
    config_name = "config.json"

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 64).view(8, 8), requires_grad=False)
        self.layers = nn.Sequential(ProcessedAttention(), DirectAttention())

    def forward(self, tokens, timestep):
        return self.layers(tokens @ self.weight)
