"""graphconv as a user installs it: from a wheel or a git URL, away from the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import graphconv as gcv
from graphconv.runtime.discovery import CUDA_PACKAGES
from tests import ROOT
from tests.marks import slow
from tests.test_docs import blocks

HEAVY_MODULES = {
    "pycuda",
    "llvmlite",
    "matplotlib",
    "networkx",
    "rich",
    "torch",
    "ml_dtypes",
}
# Of its releases 2.7.1 and 2.10.0, and of 2.11.0.
PYTORCHS_PINS = {
    "cuda12": [
        ("nvidia-cublas-cu12", "12.6.4.1"), ("nvidia-cuda-nvrtc-cu12", "12.6.77"),
        ("nvidia-cublas-cu12", "12.8.4.1"), ("nvidia-cuda-nvrtc-cu12", "12.8.93"),
        ("cuda-bindings", "12.9.4"),
    ],
    "cuda13": [("nvidia-cublas", "13.1.0.3"), ("nvidia-cuda-nvrtc", "13.0.88")],
}  # fmt: skip


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, without what git ignores, committed to a repository of its own."""
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listing.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = (
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for arguments in (("init",), ("add", "."), ("commit", "--message=snapshot")):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", slow("git URL"), "checkout without links"])
def site(request, repository, tmp_path_factory):
    """A folder with graphconv installed in it. The dependencies are the test environment's."""
    folder = tmp_path_factory.mktemp("install")
    if request.param == "wheel":
        pytest.importorskip("build")
        # By default it makes the sdist, and the wheel from that.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
        (source,) = folder.glob("*.whl")
    elif request.param == "checkout without links":
        run(
            "git",
            "clone",
            "--config",
            "core.symlinks=false",
            repository,
            source := folder / "clone",
            cwd=folder,
        )
        assert (source / "graphconv" / "nodes").is_file()
    else:
        source = f"git+{repository.as_uri()}"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source, cwd=folder)
    return folder / "site"


def files_under(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix() for path in paths if "__pycache__" not in path.parts}


def using(site):
    return os.environ | {"PYTHONPATH": str(site)}


def test_the_only_top_level_package_is_graphconv(site):
    expected = {"bin", "graphconv", f"graphconv-{gcv.__version__}.dist-info"}
    assert {path.name for path in site.iterdir()} == expected


def test_every_source_file_and_kernel_is_installed(site, repository):
    linked = {
        f"{name}/{file}" for name in ("nodes", "cuda_kernels") for file in files_under(repository / name)
    }
    # Those in subfolders are the ones that a pattern without recursion would miss.
    assert {os.path.splitext(name)[1] for name in linked if name.count("/") > 1} >= {".py", ".cu", ".cuh"}
    assert files_under(site / "graphconv") == files_under(repository / "graphconv") | linked


def link_dependencies(distribution, folder):
    """Those that it declares, and theirs, from the test environment."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        needed = importlib.metadata.distribution(requirement.name)
        for top in {path.parts[0] for path in needed.files} - {"..", *os.listdir(folder)}:
            (folder / top).symlink_to(needed.locate_file(top))
        link_dependencies(needed, folder)


def test_the_readme_example_runs_with_the_declared_dependencies_alone(site, tmp_path):
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    (dependencies := tmp_path / "dependencies").mkdir()
    link_dependencies(distribution, dependencies)
    example = blocks(ROOT / "README.md", "python")[0].code
    run(sys.executable, "-S", "-c", example, cwd=tmp_path, env=using(f"{site}{os.pathsep}{dependencies}"))


@pytest.mark.parametrize(("extra", "suffix"), [("cuda12", "-cu12"), ("cuda13", "")])
def test_an_extra_has_all_that_a_gpu_needs_and_admits_pytorchs_libraries(extra, suffix):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    bounds = {each.name: each.specifier for each in map(Requirement, listed)}
    assert bounds.keys() == {*CUDA_PACKAGES.values(), f"nvidia-cublas{suffix}", f"nvidia-cuda-nvrtc{suffix}"}
    assert all(bounds[name].contains(version) for name, version in PYTORCHS_PINS[extra])


def test_torch_compile_finds_the_back_end(site):
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    (entry,) = distribution.entry_points.select(group="torch_dynamo_backends", name="graphconv")
    assert entry.load().__name__ == "compile_graph"


def test_the_command_is_installed(site, tmp_path):
    output = run(site / "bin" / "graphconv", "--version", cwd=tmp_path, env=using(site))
    assert output == f"graphconv {gcv.__version__}\n"


@pytest.mark.parametrize("module", ["graphconv", "graphconv.cli"])
def test_importing_loads_no_heavy_library(module, tmp_path):
    loaded = run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)", cwd=tmp_path).split()
    assert module in loaded
    assert HEAVY_MODULES.isdisjoint(loaded)
    assert module != "graphconv" or "graphconv.solvers" not in loaded
