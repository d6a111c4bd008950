"""The language model example, on small files."""

import gzip
import random

import pytest

from support.example_scripts import imported, scores_alone_and_launched

language_model = imported("language_model")


def text(count, seed):
    """The last word repeats the first, so only that one of the four is a guess, among three."""
    return "".join(
        f" {word} likes {word} \n" for word in random.Random(seed).choices("abc", k=count)
    )


@pytest.mark.long
def test_it_learns_to_remember_a_word_alone_and_under_a_launch(tmp_path):
    (tmp_path / "ptb.train.txt").write_text(text(960, 0))
    (tmp_path / "ptb.test.txt.gz").write_bytes(gzip.compress(text(50, 1).encode()))
    for scores in scores_alone_and_launched(tmp_path, language_model, tmp_path):
        assert scores["perplexity"] == pytest.approx(3 ** (1 / 4), 0.05)
        assert (scores["vocabulary"], scores["test_words"]) == (6, 200)


def test_a_long_line_is_cut_so_that_each_word_is_still_predicted_once(monkeypatch):
    monkeypatch.setattr(language_model, "LONGEST", 2)
    ids = {"<eos>": 0, "<unk>": 1, "a": 2, "b": 3}
    samples = language_model.as_samples([["a", "new", "b", "<eos>"], ["b", "a", "<eos>"]], ids)
    assert samples == [([0, 2], [2, 1]), ([1, 3], [3, 0]), ([0, 3], [3, 2]), ([2], [0])]


def read(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    return language_model.read_sentences(tmp_path / "text")


@pytest.mark.parametrize("content", ["a café\nb", "\ufeff a\tcafe\u0301 \r\n\r\nb\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content.encode()) == [["a", "café", "<eos>"], ["b", "<eos>"]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b" \n", "no rows"), (b"caf\xe9", "not UTF-8"), (gzip.compress(b"a b")[:-6], "text")],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(tmp_path, content)
