"""The ways in which a language model is run, each of which gives its attention other masks and lengths."""

import contextlib
import functools

import torch

TOKENS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(9) >= torch.tensor([[0], [4]])).long()


def _generated(model, kept=None, **options):
    """Three steps' logits. The tokens are forced, so that a near tie cannot send two models different ways."""
    out = model.generate(
        TOKENS,
        attention_mask=torch.ones_like(TOKENS) if kept is None else kept,
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, tokens: [len(tokens)],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(out.logits)


def _last_logits(model):
    return model(input_ids=TOKENS, logits_to_keep=3).logits


def _packed(model):
    positions = torch.cat([torch.arange(4), torch.arange(5)])
    return model(input_ids=TOKENS[:1], position_ids=positions[None], use_cache=False).logits


USES = {
    "generation": _generated,
    "left padding": functools.partial(_generated, kept=LEFT_PADDED),
    "a static cache": functools.partial(_generated, cache_implementation="static"),
    "a padded static cache": functools.partial(_generated, kept=LEFT_PADDED, cache_implementation="static"),
    "a prompt in chunks": functools.partial(_generated, prefill_chunk_size=4),
    "the last few logits": _last_logits,
    "packed prompts": _packed,
}


def uses_of(model):
    """Those that work for this model."""
    working = {}
    for name, use in USES.items():
        with contextlib.suppress(Exception), torch.no_grad():
            if use(model).isfinite().all():
                working[name] = use
    return working
