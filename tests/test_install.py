"""The package installs outside the checkout, with its native kernel, or without one where it cannot be compiled."""

import re
import shutil
import subprocess
import sys

import pytest

from programs import ROOT, python

INSTALL = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target")
# The README's first example, and then what the installed kernel says of itself.
PROGRAM = (
    re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0]
    + """
import torch
from updaters._kernels import native, verify
print(native.__file__)
print(native.load() and verify.agrees(native, torch.device("cpu")) is None)
"""
)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    shutil.copytree(ROOT / "updaters", folder / "updaters", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def has_working_kernel(requirement, folder, **variables):
    site = folder / "site"
    python(*INSTALL, site, requirement, **variables)
    *_, file, works = python("-c", PROGRAM, cwd=folder, PYTHONPATH=str(site)).splitlines()
    assert file.startswith(str(site))
    assert (site / "updaters" / "py.typed").exists()
    return works == "True"


def test_a_wheel_that_is_built_from_the_sdist_has_the_kernel_and_suits_any_python(project, tmp_path):
    python("-m", "build", "--no-isolation", project, CFLAGS="-g0")  # Debug information is slow to compile.
    (wheel,) = (project / "dist").glob("*-py3-none-*.whl")
    assert not wheel.name.endswith("-any.whl")
    assert has_working_kernel(wheel, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="The compiler is wrapped in a shell script.")
def test_a_git_url_builds_the_kernel(project, tmp_path):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nexec cc "$@" -O1\n')  # -O1 is quick.
    compiler.chmod(0o755)
    assert has_working_kernel(f"git+{project.as_uri()}", tmp_path, CC=str(compiler))


@pytest.mark.skipif(sys.platform == "win32", reason="CC does not choose the compiler.")
def test_it_installs_and_trains_without_a_compiler(project, tmp_path):
    assert not has_working_kernel(project, tmp_path, CC=str(tmp_path / "missing"))
