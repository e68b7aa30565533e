"""The kernel cache and other CPUs, each in processes of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import numpy as np
from distnn.kernels.ops import bias
print(bias.__file__, bias.where_positive(np.float32([1, -1]), np.float32([7, 8])))
"""


def start(cache, folder, **variables):
    environment = {**os.environ, "DISTNN_CACHE_DIR": str(cache), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=folder, env=environment, text=True, **pipes)


def finish(process):
    output = process.communicate()[0]
    assert "[7. 0.]" in output
    return output


def test_workers_compile_together_once_wherever_the_package_lies_and_repair_a_torn_cache(tmp_path):
    cache = tmp_path / "cache"
    assert any("compiling" in output for output in [*map(finish, [start(cache, tmp_path) for _ in range(2)])])

    archive = shutil.make_archive(str(tmp_path / "shipped"), "zip", ROOT, "distnn")
    output = finish(start(cache, tmp_path, PYTHONPATH=archive))
    assert archive in output and "compiling" not in output

    (file,) = cache.glob("*/*")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert "compiling" in finish(start(cache, tmp_path))
    assert file.stat().st_size > len(whole) // 2


def test_an_edit_in_a_subfolder_compiles_anew_also_from_a_zip(tmp_path):
    cache, copy = tmp_path / "cache", tmp_path / "copy"
    finish(start(cache, tmp_path))
    shutil.copytree(ROOT / "distnn", copy / "distnn", ignore=shutil.ignore_patterns("__pycache__"))
    with open(copy / "distnn/kernels/sliding/winograd.py", "a") as file:
        file.write("# An edit.\n")
    archive = shutil.make_archive(str(tmp_path / "shipped"), "zip", copy, "distnn")
    assert "compiling" in finish(start(cache, tmp_path, PYTHONPATH=archive))
    assert "compiling" not in finish(start(cache, tmp_path, PYTHONPATH=str(copy)))


def test_a_cache_that_cannot_be_written_only_costs_a_warning(tmp_path):
    (tmp_path / "file").touch()
    assert "Set DISTNN_CACHE_DIR" in finish(start(tmp_path / "file" / "cache", tmp_path))


def test_kernels_follow_numbas_choice_of_a_generic_cpu():
    program = "from distnn.kernels.vectors import LANES; assert LANES == 4"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "NUMBA_CPU_NAME": "generic"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("features", "lanes"), [("+avx512f", 16), ("+avx", 8), ("+neon", 4), ("", 4)])
def test_kernels_are_right_with_the_vectors_and_tiles_of_other_cpus(features, lanes, tmp_path):
    # The kernels are shaped for the other CPU, and LLVM lowers them to instructions that this one has.
    program = f"""
import sys, pytest
from unittest import mock
from numba.core.registry import cpu_target
cpu_target.target_context  # Made now, for the real CPU.
with mock.patch("numba.core.codegen.get_host_cpu_features", return_value={features!r}):
    from distnn.kernels import vectors
assert vectors.LANES == {lanes}
files = "kernels/test_convolution", "kernels/test_streaming", "autodiff/test_memory_orders"
files += "kernels/test_top_k", "autodiff/test_histories"
sys.exit(pytest.main(["-qx", *(f"tests/{{file}}.py" for file in files)]))
"""
    environment = {**os.environ, "DISTNN_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_a_home_the_cache_is_a_private_temporary_folder(tmp_path, monkeypatch):
    from distnn.kernels.jit import cache_folder

    (tmp_path / "home").touch()
    monkeypatch.delenv("DISTNN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spare = cache_folder()
    assert spare.parent == tmp_path and spare.stat().st_mode & 0o777 == 0o700
    spare.chmod(0o777)  # Someone else could put code there.
    assert cache_folder() != spare
