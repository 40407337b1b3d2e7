"""Aule's toggles in ComfyUI's settings panel. This also runs before torch may be imported, so it stands alone."""

import contextlib
import json
import os
from pathlib import Path

import folder_paths

_STATES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


def is_on(setting: str, variable: str) -> bool:
    """The environment's variable overrides the panel's setting."""
    if typed := os.environ.get(variable, "").strip("\"'\u2018\u2019\u201c\u201d \t\r\n"):
        if typed.lower() not in _STATES:
            raise ValueError(f"{variable} is {typed!r}, but it must be on or off.")
        return _STATES[typed.lower()]
    with contextlib.suppress(OSError, ValueError):  # the panel has written nothing yet
        settings = json.loads(Path(folder_paths.get_user_directory(), "default/comfy.settings.json").read_bytes())
        return settings.get(setting) is True
    return False
