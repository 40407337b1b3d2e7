"""One settings record for the library, the processor, the nodes and the AULE_* variables."""

import contextlib
import dataclasses
import difflib
import enum
import functools
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from aule_kernels.core.errors import InputError, say_once

BACKENDS = ("triton", "vulkan", "cpu", "torch")
TOGGLES = ("triton", "vulkan", "cpu", "triton_hopper", "vulkan_matrix")

# Some of the settings, as JSON. A string hashes fast and can cross a torch.library op.
Layer = str
NO_LAYER: Layer = "{}"
# A layer's two other keys: whose calls it is for, and the settings in it that nothing overrides.
_ROLE, _INSISTED = "role", "insisted"

_FLAGS = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


class Role(str, enum.Enum):
    """Whose calls a layer is for. A direct call has no role, and gets the fast modes that it asks for."""

    DENOISER = "denoiser"
    OTHER_MODEL = "other model"


def unquoted(value: object) -> str:
    return str(value).strip().strip("\"'\u2018\u2019\u201c\u201d").strip()


def _flag(value: object) -> bool:
    if (flag := _FLAGS.get(unquoted(value).lower())) is None:
        raise ValueError("true or false (also 1 or 0, on or off, yes or no)")
    return flag


def _one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := unquoted(value).lower()) not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return choice

    return parse


def _count(value: object) -> int:
    if not unquoted(value).isdecimal():
        raise ValueError("a whole number, 0 or more")
    return int(unquoted(value))


def _device(value: object) -> str:
    return "" if value is None else unquoted(value)


def _share(value: object) -> float:
    """0.8, "0,8" and "80%" are the same."""
    text = unquoted(value).replace(",", ".")
    share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 <= share <= 1:
        raise ValueError
    return share


def _sparsity(value: object) -> float:
    with contextlib.suppress(ValueError):
        if (share := _share(value)) < 1:
            return share
    raise ValueError("at least 0 and below 1, such as 0.8")


def _max_error(value: object) -> float:
    with contextlib.suppress(ValueError):
        is_off = value is None or _FLAGS.get(unquoted(value).lower()) is False
        if (share := 0.0 if is_off else _share(value)) < 1:
            return share
    raise ValueError("a relative error below 1, such as 0.1 for 10%. 0 is off, and 1 would allow an error of 100%")


def _span(value: object) -> tuple[float, float]:
    parts = value if isinstance(value, (tuple, list)) else re.split(r"\s*[,-]\s*|\s+", unquoted(value).strip("()[] "))
    with contextlib.suppress(ValueError):
        start, end = map(_share, parts)
        if start <= end:
            return start, end
    raise ValueError("a start and an end between 0 and 1, with the start first, such as 0.2,1.0")


_PARSERS: dict[str, Callable[[object], Any]] = {
    "backend": _one_of("auto", *BACKENDS),
    "fallback": _flag,
    **dict.fromkeys(TOGGLES, _flag),
    "vulkan_max_head_dim": _count,
    "vulkan_device": _device,
    "precision": _one_of("exact", "int8"),
    "sparsity": _sparsity,
    "approximate_range": _span,
    "check_finite": _flag,
    "fp16_sums": _flag,
    "fuse": _flag,
    "max_error": _max_error,
    "fp32_scores": _flag,
}


def _parse(name: str, value: object, label: str) -> Any:
    if name not in _PARSERS:
        guess = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, _PARSERS, 1))
        raise InputError(f"Unknown setting {name!r}.{guess} The settings are {', '.join(_PARSERS)}.")
    try:
        return _PARSERS[name](value)
    except ValueError as expected:
        raise InputError(f"{label} is {value!r}, but it must be {expected}.") from None


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every setting and its default. docs/api.md says what each one means."""

    backend: str = "auto"
    fallback: bool = True
    triton: bool = True
    vulkan: bool = True
    cpu: bool = True
    triton_hopper: bool = True
    vulkan_matrix: bool = True
    vulkan_max_head_dim: int = 64
    vulkan_device: str = ""
    precision: str = "exact"
    sparsity: float = 0.0
    approximate_range: tuple[float, float] = (0.2, 1.0)
    check_finite: bool = False
    fp16_sums: bool = True
    fuse: bool = True
    max_error: float = 0.0
    fp32_scores: bool = False

    def __post_init__(self) -> None:
        for name in _PARSERS:
            object.__setattr__(self, name, _parse(name, getattr(self, name), name))

    @property
    def approximations(self) -> list[str]:
        return ["int8"] * (self.precision == "int8") + ["sparse"] * (self.sparsity > 0 or self.max_error > 0)


def make_layer(overrides: Mapping[str, object], over: Layer = NO_LAYER) -> Layer:
    """Check `overrides` now, so that a mistake is reported where it was made."""
    parsed = {name: _parse(name, value, name) for name, value in overrides.items()}
    return json.dumps(json.loads(over) | parsed, sort_keys=True)


def insisting_on(**settings: object) -> Layer:
    """For what a model's layer needs to be right, which even `configure` does not override."""
    return json.dumps({_INSISTED: json.loads(make_layer(settings))}) if settings else NO_LAYER


@functools.lru_cache(256)
def with_role(layer: Layer, role: Role = Role.DENOISER) -> Layer:
    """Unless it has one."""
    return json.dumps({_ROLE: role.value} | json.loads(layer), sort_keys=True)


@functools.lru_cache(256)
def role_of(layer: Layer) -> Role | None:
    return Role(name) if (name := json.loads(layer).get(_ROLE)) else None


def flag_in_environment(label: str) -> bool:
    typed = os.environ.get(label, "")
    return bool(unquoted(typed) and _parse(TOGGLES[0], typed, label))


@functools.cache
def environment() -> dict[str, Any]:
    """The AULE_* variables, read once. An empty one counts as unset."""
    labels = {name: f"AULE_{name.upper()}" for name in _PARSERS}
    known = [*labels.values(), "AULE_CACHE_DIR", "AULE_STAND_IN", "AULE_STAND_IN_PACED"]
    for label in os.environ:
        if label.upper().startswith("AULE_") and label not in known:
            # Other programs have AULE_ variables too, so only a near miss is worth a warning.
            for close in difflib.get_close_matches(label[5:].upper(), [each[5:] for each in known], 1):
                say_once(logging.WARNING, f"{label} is not a setting, and is ignored. Did you mean AULE_{close}?")
    return {
        name: _parse(name, os.environ[label], label)
        for name, label in labels.items()
        if unquoted(os.environ.get(label, ""))
    }


def resolve(*layers: Layer) -> Settings:
    """Later layers win, and all of them win over the environment."""
    return _resolved(tuple(environment().items()), layers)


@functools.lru_cache(256)
def _resolved(variables: tuple[tuple[str, Any], ...], layers: tuple[Layer, ...]) -> Settings:
    values = dict(variables)
    for layer in layers:
        values |= json.loads(layer)
    values.pop(_ROLE, None)
    values |= values.pop(_INSISTED, {})
    # A user must be able to escape a crashing driver without editing a workflow.
    values |= {name: False for name, value in variables if name in TOGGLES and value is False}
    return Settings(**values)
