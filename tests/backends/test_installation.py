"""What users are told when Triton is missing or broken, and what makes its checks run again."""

import contextlib
import importlib.metadata
import sys
from types import SimpleNamespace

import pytest
import torch
import triton
from support.contract import PORTABLE, inputs

import aule_kernels as aule
from aule_kernels.backends.triton.runtime import installation, program
from aule_kernels.cli import main
from aule_kernels.platform import system

PORTABLE_PYTHON = r"C:\My Apps\python_embeded\python.exe"


@pytest.mark.parametrize(
    ("platform", "python", "version", "hip", "command"),
    [
        (
            "win32",
            PORTABLE_PYTHON,
            "2.8.0+cu128",
            None,
            f'"{PORTABLE_PYTHON}" -m pip install {{}} triton-windows==3.4.*',
        ),
        ("win32", "python.exe", "2.11.0+rocm7.2", "7.2.1", "python.exe -m pip install {} triton-windows==3.6.*"),
        ("linux", "/my env/python", "2.9.1", None, "'/my env/python' -m pip install {} 'triton==3.5.*'"),
        ("linux", "python", "2.99.0.dev1", None, "python -m pip install {} triton"),
        (
            "linux",
            "python",
            "2.9.0+rocm6.4",
            "6.4.43482",
            "python -m pip install {} 'pytorch-triton-rocm==3.5.*' --index-url https://download.pytorch.org/whl/rocm6.4",
        ),
    ],
)
def test_the_command_fits_this_python_and_torch(platform, python, version, hip, command, monkeypatch):
    monkeypatch.setattr(installation, "sys", SimpleNamespace(platform=platform, executable=python))
    monkeypatch.setattr(installation, "torch", SimpleNamespace(__version__=version, version=SimpleNamespace(hip=hip)))
    assert installation.remedy() == "Run: " + command.format("--force-reinstall --no-deps")


def test_an_old_torch_is_told_to_upgrade(monkeypatch):
    monkeypatch.setattr(installation, "torch", SimpleNamespace(__version__="2.7.1"))
    assert installation.remedy().startswith("Upgrade torch to 2.8")


def test_the_table_knows_the_installed_torch():
    assert f"=={triton.__version__.rsplit('.', 1)[0]}.*" in installation.remedy()


@pytest.mark.parametrize("fault", ["missing", "cannot compile"])
def test_the_doctor_and_the_report_give_the_cause_and_the_command(fault, monkeypatch, capfd):
    def no_assembler(*_):
        raise RuntimeError("pages of compiler output\n\nCannot find ptxas")

    if fault == "missing":
        monkeypatch.setattr(installation, "import_problem", lambda _: "ModuleNotFoundError: No module named 'triton'")
        monkeypatch.setattr(installation, "triton_problem", installation.triton_problem.__wrapped__)
    else:
        monkeypatch.setattr(program.Program, "load", no_assembler)
    assert main(["doctor"]) == 0
    (doctor,) = (line for line in capfd.readouterr().out.splitlines() if line.startswith("triton"))
    with aule.configure(backend="triton"), aule.record() as report:
        aule.flash_attention(*PORTABLE.moved(inputs(torch.float16, 9, 9))[:3])
    for text in (doctor, str(report)):
        assert "available" not in text
        assert ("No module named 'triton'" if fault == "missing" else "Cannot find ptxas") in text
        assert installation.remedy() in text


def test_a_working_triton_passes_the_doctors_test():
    assert aule.get_backend_info(test=True)["triton"]["available"]


def test_a_triton_windows_fix_is_a_new_version(monkeypatch):
    def version(name):
        if name != "triton-windows":
            raise importlib.metadata.PackageNotFoundError
        return f"{triton.__version__}.post27"

    monkeypatch.setattr(importlib.metadata, "version", version)
    assert installation.triton_version.__wrapped__().endswith(".post27")


def test_a_radeon_driver_update_on_windows_is_a_new_system(monkeypatch):
    """The registry has a key for each adapter, and one that users may not read."""

    def open_key(parent, name):
        if name == "Properties":
            raise PermissionError
        return contextlib.nullcontext(name)

    registry = SimpleNamespace(
        HKEY_LOCAL_MACHINE=None,
        OpenKey=open_key,
        QueryInfoKey=lambda key: (2, 0, 0),
        EnumKey=lambda key, index: ("0000", "Properties")[index],
        QueryValueEx=lambda key, name: ({"DriverVersion": "32.0.21025.1"}[name], 1),
    )
    monkeypatch.setitem(sys.modules, "winreg", registry)
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(system, "_amd_driver", system._amd_driver.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert system.driver(torch.device("cuda")) == "driver 32.0.21025.1"
