import ctypes
from importlib import metadata
from types import SimpleNamespace

import pytest

from moe_backends.backends.reference import ReferenceMoE
from moe_backends.cli import versions
from tests.cli.calling import invoke, report
from tests.support.fakes import fake


def listed_versions():
    return {each["name"]: each for each in report("list")["versions"]}


def test_another_packages_backend_is_listed(install):
    theirs = fake("[theirs]", None, SUPPORTED_SMS=frozenset({120, 89}), __module__="acme.moe")
    install(ReferenceMoE, theirs)
    reference, found = report("list")["backends"]
    assert (reference["sms"], found["sms"]) == (None, [89, 120])
    lines = [" ".join(line.split()) for line in invoke("list").stdout.splitlines()]
    assert "[theirs] 89, 120 by name acme fp8_block, none" in lines


@pytest.mark.parametrize(
    ("name", "version", "mismatch"),
    [
        ("torch", "2.12.0+cu130", None),
        ("torch", "2.9.1", "torch is 2.9.1, expected >=2.11,<2.15"),
        ("vllm", "0.36.1rc1.dev5", None),
        ("vllm", "0.37.0", "vllm is 0.37.0, expected >=0.36,<0.37"),
        ("vllm", None, None),
        ("nvidia-cutlass-dsl", None, "nvidia-cutlass-dsl is missing, expected >=4.8,<4.9"),
        ("filelock", "3.0", "filelock is 3.0, expected >=3.16"),
    ],
)
def test_a_version_is_held_against_the_declared_range(monkeypatch, name, version, mismatch):
    def pretend(asked, stock=metadata.version):
        if asked == name and version is None:
            raise metadata.PackageNotFoundError(asked)
        return version if asked == name else stock(asked)

    monkeypatch.setattr(metadata, "version", pretend)
    found = listed_versions()[name]
    assert (found["installed"], found["mismatch"]) == (version, mismatch)
    assert mismatch is None or mismatch in invoke("list").stdout


@pytest.mark.parametrize(
    ("status", "cuda", "installed", "fits"),
    [(0, 13010, "1.2 (CUDA 13.1)", True), (0, 12080, "1.2 (CUDA 12.8)", False), (9, 0, None, True)],
)
def test_the_driver(monkeypatch, status, cuda, installed, fits):
    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: status,
        nvmlSystemGetDriverVersion=lambda text, size: setattr(text, "value", b"1.2") or 0,
        nvmlSystemGetCudaDriverVersion=lambda to: setattr(to.contents, "value", cuda) or 0,
        nvmlShutdown=lambda: 0,
    )
    pretended = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name: nvml})
    monkeypatch.setattr(versions, "ctypes", pretended)
    driver = listed_versions()["driver"]
    assert (driver["installed"], driver["mismatch"] is None) == (installed, fits)


@pytest.mark.gpu
def test_the_real_driver_is_found():
    assert "CUDA" in listed_versions()["driver"]["installed"]
