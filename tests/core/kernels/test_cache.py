import os
import shutil
import subprocess
import sys

import pytest

from headrace.core.kernels.cache import cache_folder

# For each batch shape: a result, how many files that run added to the cache, and if numba is there.
SCRIPT = """
import sys
import numpy as np
import headrace as hr

x = hr.layers.data("x", [2], lod_level=1)
rnn = hr.layers.DynamicRNN()
with rnn.block():
    row, total = rnn.step_input(x), rnn.memory(shape=[2])
    rnn.update_memory(total, total := total + row)
    rnn.output(total)
executor, written = hr.Executor(), []
sys.addaudithook(lambda event, args: event == "os.rename" and written.append(args))
for lengths in [2, 1], [5, 0, 300], [], [1]:
    feed = {"x": hr.create_lod_tensor(np.ones((sum(lengths), 2)), [lengths])}
    written.clear()
    [sums] = executor.run(feed=feed, fetch_list=rnn())
    print(int(sums.sum()), len(written), int("numba" in sys.modules))
"""
SUMS = (8, 90330, 0, 2)


def start(cache):
    environment = os.environ | {"HEADRACE_CACHE_DIR": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, env=environment)


def compilations(process):
    lines = process.communicate()[0].splitlines()
    assert process.returncode == 0
    sums, counts, imported = zip(*(map(int, line.split()) for line in lines), strict=True)
    assert sums == SUMS
    assert all(imported) == any(counts)
    return counts


@pytest.fixture(scope="module")
def cold_start(tmp_path_factory):
    """A cache that three processes filled at once, and what each of them compiled."""
    cache = tmp_path_factory.mktemp("cache")
    return cache, list(map(compilations, [start(cache) for _ in range(3)]))


def test_processes_that_start_together_leave_a_cache_that_serves_the_next(cold_start):
    cache, compiled = cold_start
    assert any(first for first, *_ in compiled)
    assert compilations(start(cache)) == (0, 0, 0, 0)


def test_a_new_batch_shape_compiles_nothing(cold_start):
    assert [later for _, *later in cold_start[1]] == [[0, 0, 0]] * 3


def test_a_cache_whose_files_were_cut_short_is_compiled_again(cold_start, tmp_path):
    shutil.copytree(cold_start[0], tmp_path, dirs_exist_ok=True)
    for path, size in zip(sorted(tmp_path.rglob("*.o")), (0, 20, 400), strict=False):
        os.truncate(path, size)
    assert compilations(start(tmp_path))[0] == 3


def test_a_cache_that_others_can_write_to_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    assert cache_folder().stat().st_mode & 0o777 == 0o700
    cache_folder().chmod(0o777)
    with pytest.raises(PermissionError, match="other users can write to it"):
        cache_folder()


def test_a_cache_that_cannot_be_made_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(PermissionError, match=r"cannot make the kernel cache .* HEADRACE_CACHE"):
        cache_folder()
