"""Interrupts, forks and suspension: whatever befalls one call, the next is right."""

import errno
import os
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
import torch
from support import ROOT

import aule_kernels as aule
from aule_kernels.backends import cpu
from aule_kernels.backends.vulkan import discovery
from aule_kernels.dispatch import cache
from aule_kernels.platform import child


def python(*arguments, seconds=120):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=seconds)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Validation " not in done.stdout + done.stderr, done.stdout[-3000:]
    return done.stdout


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=pytest.mark.gpu), "vulkan", "cpu", "torch"])
def test_interrupts_at_random_moments(backend, full):
    count = 2000 if full else 200
    assert f"{count} interrupts left" in python(ROOT / "tests/support/interrupt.py", backend, count, seconds=600)


FORKING = """
import os, sys, threading, torch, aule_kernels as aule
torch.set_num_threads(1)
query = torch.randn(1, 2, 64, 16)
want = torch.nn.functional.scaled_dot_product_attention(query, query, query)

def attend(backend):
    with aule.configure(backend=backend), aule.record() as report:
        torch.testing.assert_close(aule.flash_attention(query, query, query, False), want)
    print(report, flush=True)

def in_a_child(backend):
    if (child := os.fork()) == 0:
        attend(backend)
        sys.exit(7)  # with Python's own teardown
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


def test_a_child_that_is_forked_after_vulkan_falls_back_and_exits():
    printed = python("-c", FORKING + "attend('vulkan'); in_a_child('vulkan'); attend('vulkan')")
    assert printed.count("1 attention call: vulkan 1") == 2
    assert "forked from one that had used Vulkan" in printed


def test_a_child_that_is_forked_while_another_thread_decides():
    deciding = """
inside, forked = threading.Event(), threading.Event()

def slow_attention(query, key, value, mask):
    inside.set(), forked.wait()
    return query

thread = threading.Thread(target=lambda: aule.Host.attention(query, query, query, replaced=slow_attention))
thread.start(), inside.wait()
in_a_child("auto")
forked.set()
"""
    assert "1 attention call" in python("-c", FORKING + deciding)


def test_time_spent_suspended_is_not_held_against_a_check():
    suspending = "import os, signal, time; parent = os.getppid(); os.kill(parent, signal.SIGSTOP); time.sleep(4)"
    code = f"{suspending}; os.kill(parent, signal.SIGCONT); time.sleep(0.3); answer = 'done'"
    assert python("-c", f"from aule_kernels.platform import child; print(child.run({code!r}, None, 3))") == "done\n"


def test_a_child_runs_on_a_full_disk():
    with mock.patch.object(tempfile, "tempdir", "/dev/full"):
        assert child.run("answer = request + 1", 1, 60) == 2


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("ptxas: Disk quota exceeded")]
)
def test_a_full_disk_is_named_as_the_cause(error, monkeypatch):
    monkeypatch.setattr(cpu, "forward", mock.Mock(side_effect=error))
    with aule.configure(backend="cpu"), aule.record() as report:
        aule.flash_attention(*torch.ones(3, 1, 1, 4, 8))
    assert "The disk is full" in str(report)
    monkeypatch.setattr(child, "run", mock.Mock(side_effect=error))
    assert discovery.discover.__wrapped__().startswith("The disk is full")


@pytest.mark.trials
def test_a_crash_on_a_full_disk_is_not_held_against_the_driver(monkeypatch):
    discovery.discover()
    monkeypatch.setattr(child, "run", mock.Mock(side_effect=child.ChildDied("crashed a separate process")))
    with mock.patch.object(tempfile, "TemporaryFile", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        with aule.configure(backend="vulkan"), aule.record() as report:
            aule.flash_attention(*torch.ones(3, 1, 1, 4, 8))
        assert "The disk is full" in str(report) and discovery.discover.__wrapped__().startswith("The disk is full")
    assert [entry for entry in cache.entries() if entry.key.kind == "check"] == []
