"""What is installed, and what importing it costs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ["core", "deploy", "proto", "pserver", "trainer"]


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    # From a copy, since building leaves files beside the source.
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in [*FOLDERS, "src"]:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=junk)
    for name in ["pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, tmp_path)
    # With no --wheel it is built from the sdist, which checks that too.
    command = [sys.executable, "-m", "build", "--no-isolation"]
    built = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr

    sources = [path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    sources += [Path(path.name) for path in (ROOT / "src" / "headrace").iterdir()]
    suffixes = {".py", ".pyi", ".proto", ".typed"}
    [wheel] = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"headrace/{path.as_posix()}" for path in sources if path.suffix in suffixes}


@pytest.mark.parametrize(
    ("code", "unneeded"),
    [
        ("import headrace.deploy.cli", {"headrace.core.ops", "cryptography"}),
        ("from headrace import Trainer, io, layers, load", set()),
    ],
)
def test_importing_loads_nothing_heavy(tmp_path, code, unneeded):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    loaded = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "headrace" in loaded
    assert not {"grpc", "numba", "scipy", "cupy", "pyarrow", "onnx", *unneeded}.intersection(loaded)
