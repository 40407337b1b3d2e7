"""What the trials found on this computer: one small file for each finding.

Nothing here fails a call. A file that cannot be read is a miss, and a finding that cannot be written is held
in memory. Each format has a folder of its own, so that no release reads or overwrites a newer one's files.
"""

import contextlib
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from aule_kernels.core.errors import say_once, summarise
from aule_kernels.core.settings import unquoted

FORMAT = 1
MAX_ENTRIES = 2000


class Key(NamedTuple):
    kind: str
    system: str  # the device, its driver and the libraries' versions
    subject: str


class Entry(NamedTuple):
    key: Key
    outcome: str
    detail: str = ""


_known: dict[Key, Entry] = {}


def folder() -> Path:
    if named := unquoted(os.environ.get("AULE_CACHE_DIR", "")):
        return Path(os.path.expanduser(os.path.expandvars(named)), f"format-{FORMAT}")
    try:
        import platformdirs
    except ImportError:  # a plain clone into ComfyUI
        return Path(os.path.expanduser("~/.cache/aule"), f"format-{FORMAT}")
    return platformdirs.user_cache_path("aule", appauthor=False) / f"format-{FORMAT}"


def _path(key: Key) -> Path:
    return folder() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"


def _files() -> list[Path]:
    """Only ours, half-written ones included."""
    return list(folder().glob("[0-9a-f]" * 32 + ".*"))


def _read(path: Path) -> Entry | None:
    try:
        fields = json.loads(path.read_bytes())
        texts = [fields[name] for name in (*Key._fields, "outcome", "detail")]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return Entry(Key(*texts[:3]), *texts[3:]) if all(isinstance(text, str) for text in texts) else None


def _write(entry: Entry) -> Entry:
    """Of two processes that race, the first wins, and both go on with its finding."""
    path = _path(entry.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        fields = {**entry.key._asdict(), "outcome": entry.outcome, "detail": entry.detail}
        draft.write_text(json.dumps(fields, indent=1))
        try:
            os.link(draft, path)
        except OSError:  # it exists, or the file system has no hard links
            if (earlier := _read(path)) and earlier.key == entry.key:
                return earlier
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    return entry


def _prune() -> None:
    with contextlib.suppress(OSError):  # another process is pruning
        if len(files := _files()) > MAX_ENTRIES:
            for path in sorted(files, key=os.path.getmtime)[:-MAX_ENTRIES]:
                path.unlink()


def _forget(key: Key) -> None:
    _known.pop(key, None)
    with contextlib.suppress(OSError):  # `keep` says so
        _path(key).unlink(missing_ok=True)


def find(key: Key, outcomes: Collection[str] | None = None) -> Entry | None:
    """A finding with none of the possible `outcomes` is damaged, and makes way for a new one."""
    if key not in _known and (entry := _read(_path(key))) and entry.key == key:
        _known.setdefault(key, entry)
    if (entry := _known.get(key)) and outcomes is not None and entry.outcome not in outcomes:
        _forget(key)
        return None
    return entry


def keep(entry: Entry) -> Entry:
    """The entry that holds from now on: this one, or an earlier one for its key."""
    try:
        entry = _write(entry)
        _prune()
    except OSError as error:
        cause = error.strerror or summarise(error)
        remedy = "Every start will repeat its checks and timings. Set AULE_CACHE_DIR to a folder that can be."
        say_once(logging.WARNING, f"{folder()} cannot be written ({cause}). {remedy}")
    return _known.setdefault(entry.key, entry)


def replace(entry: Entry) -> None:
    _forget(entry.key)
    keep(entry)


def entries() -> list[Entry]:
    with contextlib.suppress(OSError):
        return sorted(entry for path in _files() if path.suffix == ".json" and (entry := _read(path)))
    return []


def clear() -> int:
    """The number of files removed. Unlike the rest, this raises OSError."""
    _known.clear()
    files = _files()
    for path in files:
        path.unlink(missing_ok=True)
    return len(files)
