"""The order of an epoch, on tables of many blocks and windows."""

import gzip
import os
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from headrace import data
from headrace.trainer.data import delimited, files

from support.tables import bind, bound, saved

SIZE = 6000
NUMBER = data.Numbers("n")
FORMS = ["csv", "gzip", "zstd", "json", "parquet", "mixed"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 256)
    monkeypatch.setattr("headrace.trainer.data.passes.WINDOW_BYTES", 64 << 10)
    monkeypatch.setattr("headrace.trainer.data.passes.PIECE_BYTES", 16 << 10)


def written(folder, form, numbers=range(SIZE)):
    if form == "mixed":
        return [written(folder, f, numbers[k * 1200 :][:1200]) for k, f in enumerate(FORMS[:5])]
    path = folder / f"{numbers[0]}.{form}"
    if form == "parquet":
        pq.write_table(pa.table({"n": numbers, "x": numbers}), path, row_group_size=100)
        return path
    text = ("n,x\n" + "".join(f"{n},x\n" for n in numbers)).encode()
    forms = {
        "csv": text,
        "gzip": gzip.compress(text),
        "zstd": pa.compress(text, "zstd", asbytes=True),
        "json": "".join(f'{{"n":{n}}}\n' for n in numbers),
    }
    return saved(folder, forms[form], path.name)


def listed(batches):
    return [batch.feed["n"].data.ravel().astype(int).tolist() for batch in batches]


def joined(batches):
    return [n for batch in listed(batches) for n in batch]


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_depends_only_on_the_seed_and_its_number(tmp_path, form):
    path = written(tmp_path, form)
    feeds = bound(path, n=NUMBER)
    assert joined(feeds.epoch(70)) == list(range(SIZE))
    alone = listed(feeds.epoch(70, seed=[1, 0]))
    order = [n for batch in alone for n in batch]
    assert sorted(order) == list(range(SIZE)) != order != joined(feeds.epoch(70, seed=[1, 86]))

    for rank in range(3):
        share = bound(path, n=NUMBER).epoch(70, rank, 3, [1, 0], skip=60)
        assert listed(share) == [batch[rank::3] for batch in alone[60:]]
    numbers = [0, 3, 4, 80, 9, 85, 4]
    dealt = feeds.pick(70, iter([*numbers, 86, 0]), [1, 0])
    assert listed(dealt) == [alone[n] for n in numbers]
    assert listed(feeds.pick(70, range(1, 1000, 4), [1, 0])) == alone[1::4]


@pytest.mark.parametrize("form", ["csv", "gzip", "zstd", "parquet"])
def test_a_sorted_table_larger_than_a_window_is_mixed_throughout(tmp_path, form):
    order = np.array(joined(bound(written(tmp_path, form), n=NUMBER).epoch(500, seed=[0, 0])))
    late = (order >= SIZE // 2).reshape(12, -1).mean(1)
    assert ((late > 0.2) & (late < 0.8)).all()


def test_every_trainer_gets_a_batch_even_if_its_share_is_empty():
    feeds = bound({"n": [1, 2, 3], "t": ["a"] * 3}, n=NUMBER, t=data.Tokens("t"))
    batches = list(feeds.epoch(2, 1, 2))
    assert [(batch.size, batch.share) for batch in batches] == [(2, 1), (1, 0)]
    assert (batches[1].feed["n"].shape(), batches[1].feed["t"].lod()) == ([0, 1], [[0]])
    assert [batch.share for batch in feeds.epoch(2, 2, 3)] == [0, 0]


def spied(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[1:]) or original(*args))
    return calls


def test_a_trainer_parses_only_its_share_and_seeking_reads_only_one_window(tmp_path, monkeypatch):
    table = data.read(written(tmp_path, "csv"))
    parsed = spied(monkeypatch, delimited.Delimited, "decode")
    list(bound(table, n=NUMBER).epoch(60, 1, 4, [0]))
    assert sum(len(records) for records, _ in parsed) == SIZE // 4
    read = spied(monkeypatch, files.TextFile, "read")
    assert len(joined(bound(table, n=NUMBER).epoch(60, seed=[0], skip=99))) == 60
    assert len(read) < len(table.blocks) / 4


@pytest.mark.parametrize("gap", [2, 8])
def test_dealt_batches_are_decoded_in_bulk_or_alone_and_never_asked_for_early(
    tmp_path, monkeypatch, gap
):
    feeds, asked = bound(written(tmp_path, "csv"), n=NUMBER), []
    every, numbers = listed(feeds.epoch(10, seed=[0])), range(1, 600, gap)
    parsed = spied(monkeypatch, delimited.Delimited, "decode")
    for k, batch in enumerate(feeds.pick(10, (asked.append(n) or n for n in numbers), [0])):
        assert (listed([batch]), len(asked)) == ([every[numbers[k]]], k + 1)
    if gap == 2:
        assert len(parsed) < len(numbers) / 4
    else:
        assert sum(len(records) for records, _ in parsed) < 0.75 * SIZE


def test_a_large_file_is_indexed_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.trainer.data.notes.WORTH_KEEPING", 0)
    monkeypatch.setattr("headrace.trainer.data.notes.cache_folder", lambda: tmp_path)
    path, passes = written(tmp_path, "gzip"), spied(monkeypatch, files.TextFile, "_index")
    first, second = (joined(bound(path, n=NUMBER).epoch(500, seed=[0], skip=9)) for _ in "ab")
    assert (first, len(passes)) == (second, 1)
    assert len(data.read(written(tmp_path, "gzip", range(10)))) == 10


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_one_changed_cell_changes_the_identity_and_stops_a_pass(tmp_path, form):
    path = written(tmp_path, form)
    feeds = bound(path, n=NUMBER)
    moved = saved(tmp_path, path.read_bytes(), "moved")
    assert bound(moved, n=NUMBER).identity() == feeds.identity()
    assert bound(moved, n=data.Numbers("n", log=True)).identity() != feeds.identity()
    written(tmp_path, form, [*range(3050), 3051, *range(3051, SIZE)])
    assert bound(path, n=NUMBER).identity() != feeds.identity()
    with pytest.raises(data.DataError, match="has changed since it was opened"):
        list(feeds.epoch(100))


def test_splits_are_exact_disjoint_and_nest(tmp_path):
    table = data.read(written(tmp_path, "gzip"))
    rest, test = table.split(0.2)
    parts = [joined(bound(t, n=NUMBER).epoch(99, seed=[0])) for t in (*rest.split(0.25), test)]
    assert list(map(len, parts)) == [3600, 1200, 1200]
    assert sorted(n for part in parts for n in part) == list(range(SIZE))
    assert 500 < sum(n < SIZE // 2 for n in parts[2]) < 700
    same = data.read(written(tmp_path, "parquet")).split(0.2)[1]
    assert joined(bound(same, n=NUMBER).epoch(99)) == sorted(parts[2])
    assert joined(bound(table.split(0.1, seed=None)[1], n=NUMBER).epoch(99)) == [*range(5400, SIZE)]


def test_bad_rows_are_skipped_within_the_budget_on_any_topology(tmp_path, capsys):
    bad = {10: "ten", 11: "1,2", 3000: '"open', 5999: "1e99"}
    path = saved(tmp_path, "n,x\n" + "".join(f"{bad.get(n, n)},x\n" for n in range(SIZE)))
    found = []
    for rank in range(3):
        dataset = data.Dataset(data.read(path, skip_bad_rows=4), {"n": NUMBER})
        found += joined(bind(dataset).epoch(64, rank, 3, [0], skip=0))
        assert dataset.skipped_rows == 4
    assert sorted(found) == [n for n in range(SIZE) if n not in bad]
    notice = f"skipping 4 bad rows of 6,000; the first is {path}, line 12: n is 'ten'"
    assert notice in capsys.readouterr().err
    with pytest.raises(data.DataError, match=r"more than skip_bad_rows=3 rows are bad.*line 12"):
        bound(data.read(path, skip_bad_rows=3), n=NUMBER)
    with pytest.raises(data.DataError, match="all rows are bad"):
        bound(data.read({"n": ["x"]}, skip_bad_rows=3), n=NUMBER)


def test_a_pass_that_is_given_up_leaves_no_thread_or_open_file(tmp_path):
    feeds = bound(written(tmp_path, "mixed"), n=NUMBER)
    list(feeds.epoch(1000))
    before = threading.active_count(), len(os.listdir("/dev/fd"))
    batches = feeds.epoch(10, seed=[0])
    assert len(list(islice(batches, 3))) == 3
    assert threading.active_count() == before[0] + 1
    batches.close()
    assert (threading.active_count(), len(os.listdir("/dev/fd"))) == before
