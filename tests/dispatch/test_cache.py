"""The cache of findings: its format, and the ways in which a disk lets it down."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aule_kernels.dispatch import cache
from aule_kernels.dispatch.cache import Entry, Key

KEY = Key("race", "a card, a driver", "a shape")
ENTRY = Entry(KEY, "torch", "cpu 2 ms, torch 1 ms")
# As released. Every later release must open this file.
FORMAT_1 = (
    "format-1/85498f8132d0c3a6e096a88bd5b6756c.json",
    '{"kind": "race", "system": "a card, a driver", "subject": "a shape", "outcome": "torch",'
    ' "detail": "cpu 2 ms, torch 1 ms"}',
)


def restart():
    cache._known.clear()


def put(name, content):
    path = Path(os.environ["AULE_CACHE_DIR"], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_format_1_opens():
    put(*FORMAT_1)
    assert cache.find(KEY) == ENTRY
    assert cache.entries() == [ENTRY]


def test_a_finding_outlives_the_process_and_belongs_to_its_system():
    cache.keep(ENTRY)
    restart()
    assert cache.find(KEY) == ENTRY
    assert cache.find(KEY._replace(system="a card, a newer driver")) is None


@pytest.mark.parametrize(
    "content",
    [b"", b"\0" * 99, b"\xff\xfe{", "[" * 10**5, "[]", "7", FORMAT_1[1][:50], FORMAT_1[1].replace('"torch",', "1,")],
    ids=range(8),
)
def test_a_corrupt_file_is_a_miss_and_is_mended(content):
    put(FORMAT_1[0], content)
    assert (cache.find(KEY), cache.entries()) == (None, [])
    cache.keep(ENTRY)
    restart()
    assert cache.find(KEY) == ENTRY


def test_a_newer_format_and_other_files_are_left_alone():
    others = [put(FORMAT_1[0].replace("format-1", "format-2"), FORMAT_1[1]), put("format-1/notes.json", FORMAT_1[1])]
    assert cache.find(KEY) is None
    cache.keep(ENTRY)
    assert cache.clear() == 1
    assert cache.find(KEY) is None
    assert [path.read_text() for path in others] == [FORMAT_1[1]] * 2


def test_an_unwritable_folder_warns_once_and_findings_still_hold(monkeypatch, caplog):
    monkeypatch.setenv("AULE_CACHE_DIR", str(put("a file", "") / "below it"))
    assert [cache.keep(ENTRY), cache.keep(ENTRY._replace(outcome="cpu")), cache.find(KEY)] == [ENTRY] * 3
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "Set AULE_CACHE_DIR" in caplog.text


def test_of_concurrent_writers_the_first_wins():
    rivals = [ENTRY._replace(outcome=str(index)) for index in range(64)]
    (winner,) = set(ThreadPoolExecutor(8).map(cache._write, rivals))
    assert cache.entries() == [winner]
    assert len(list(cache.folder().iterdir())) == 1


def test_a_file_system_without_hard_links(monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    cache.keep(ENTRY)
    assert cache.entries() == [ENTRY]


def test_the_oldest_go_when_it_is_full(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    for index in range(5):
        entry = cache.keep(Entry(KEY._replace(subject=str(index)), "cpu"))
        os.utime(cache._path(entry.key), (index, index))
    assert [entry.key.subject for entry in cache.entries()] == ["2", "3", "4"]


@pytest.mark.parametrize("typed", ["~/my cache", ' "$HOME/my cache" ', "'~/my cache/'\r"])
def test_the_folder_as_people_type_it(typed, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AULE_CACHE_DIR", typed)
    assert cache.folder().parent == tmp_path / "my cache"


@pytest.mark.parametrize("hidden", [{}, {"platformdirs": None}], ids=["platformdirs", "a plain clone"])
def test_the_default_folder(hidden, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AULE_CACHE_DIR", " ")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, module in hidden.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert cache.folder().parent == tmp_path / ".cache/aule"
