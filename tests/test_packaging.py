"""The package as users get it: built, and installed outside the checkout."""

import shutil
import sys
import sysconfig
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.jobs import ROOT, describe, mpiexec, run_command

pytestmark = pytest.mark.job


def check(*words, **options):
    result = run_command(words, timeout=600, **options)
    assert result.returncode == 0, describe(result)
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    check(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "moempi", folder / "moempi")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        check("git", *identity, *words, cwd=folder)
    return f"git+{folder.as_uri()}"


def package_files(folder):
    files = (path for path in (folder / "moempi").rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix() for path in files if "__pycache__" not in path.parts
    }


def test_the_wheel_is_pure_and_holds_the_whole_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert names == package_files(ROOT)
    assert {".cu", ".cuh", ".npz", ".typed"} <= {Path(name).suffix for name in names}


def test_the_wheel_refuses_a_numpy_with_which_cupy_has_no_bfloat16(wheel):
    (installed,) = distributions(path=[str(wheel)])
    (numpy,) = (it for it in map(Requirement, installed.requires) if it.name == "numpy")
    assert (numpy.marker, "2.1.1" in numpy.specifier) == (None, False)


def install_beside(source, folder):
    """Install only moempi, with no network, and return the folder of its package."""
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--prefix", folder]
    check(sys.executable, "-m", "pip", "install", *options, source)
    return Path(sysconfig.get_path("purelib", vars={"base": folder}))


def test_an_install_from_git_has_the_same_files(git_url, tmp_path):
    assert package_files(install_beside(git_url, tmp_path)) == package_files(ROOT)


def test_the_installed_wheel_runs_on_four_ranks(wheel, tmp_path):
    packages = install_beside(wheel, tmp_path)
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": packages}}
    where = check(sys.executable, "-c", "import moempi; print(moempi.__file__)", **options)
    assert where.startswith(str(packages))
    small = ["--tokens", 256, "--width", 32, "--steps", 1]
    report = check(mpiexec(), "-n", 4, tmp_path / "bin/moempi", "run", *small, **options)
    assert "passed" in report


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_declared_dependencies_are_enough(source, request, tmp_path):
    """A new environment, filled by pip from the package's metadata alone. Needs the network."""
    commands = tmp_path / "venv/bin"
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": None, "MPI4PY_LIBMPI": None}}
    check(sys.executable, "-m", "venv", commands.parent, **options)
    check(commands / "pip", "install", request.getfixturevalue(source), "mpich", **options)
    check(commands / "mpiexec", "-n", 4, commands / "moempi", "run", **options)
