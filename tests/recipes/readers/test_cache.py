import os
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddfleet.config.errors import Error
from oddfleet.config.stored import cache_folder
from oddfleet.recipes.readers import cache as cache_module
from oddfleet.recipes.readers import text as tokenizers
from oddfleet.recipes.readers.cache import cached, fingerprint
from oddfleet.recipes.readers.text import Bytes, Words, learn_words, open_text, tokenize


def source_of(path, text):
    path.write_text(text)
    return open_text(str(path))[0]


def test_of_many_at_once_one_fills_the_entry():
    fills, together = [], threading.Barrier(8)

    def fill(folder):
        fills.append(folder)
        return (folder / "data").write_bytes(bytes(2**20))

    def ask(_):
        together.wait()
        folder, size = cached("test", "key", fill)
        return (folder / "data").stat().st_size, size

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [(2**20, 2**20)] * 8
    assert len(fills) == 1


def test_an_interrupted_fill_leaves_nothing(cache):
    def fill(folder):
        (folder / "data").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("test", "key", fill)
    assert not list(cache.rglob("data"))
    assert cached("test", "key", lambda folder: "whole")[1] == "whole"


def test_a_truncated_entry_is_written_again(tmp_path):
    source = source_of(tmp_path / "a.txt", "some text\n")
    os.truncate(tokenize(source, Bytes()).tokens.path, 3)
    assert tokenize(source, Bytes()).tokens.array.tobytes() == b"some text\n"


def test_a_change_that_keeps_size_and_time_gives_new_tokens(tmp_path):
    path = tmp_path / "a.txt"
    tokenize(source_of(path, "old\n"), Bytes())
    before = path.stat()
    path.write_text("new\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenize(open_text(str(path))[0], Bytes()).tokens.array.tobytes() == b"new\n"


def test_large_files_are_known_by_their_times(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MOST_HASHED_BYTES", 0)
    path = tmp_path / "a.txt"
    path.write_text("text")
    before = fingerprint([path])
    assert fingerprint([path]) == before
    os.utime(path, (1, 1))
    assert fingerprint([path]) != before


def test_another_tokenizer_gives_other_tokens(tmp_path):
    source = source_of(tmp_path / "a.txt", "a b\n")
    assert tokenize(source, Words(("<unk>", "<eos>", "a"))).tokens.array.tolist() == [2, 0, 1]
    assert tokenize(source, Words(("<unk>", "<eos>", "b"))).tokens.array.tolist() == [0, 2, 1]


def test_the_word_list_keeps_the_commonest(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "MOST_WORDS", 4)
    monkeypatch.setattr(tokenizers, "MOST_COUNTED_WORDS", 100)
    text = " ".join(f"the of the rare{number}" for number in range(10_000))
    assert learn_words(source_of(tmp_path / "a.txt", text)).words == ("<unk>", "<eos>", "the", "of")


def test_text_without_blanks_does_not_end_up_in_the_word_list(tmp_path):
    assert learn_words(source_of(tmp_path / "a.txt", "a " + "x" * 1000)).words == ("<unk>", "<eos>", "a")


def test_a_corpus_without_a_blank_is_tokenised_and_pickled_without_holding_it(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MOST_HASHED_BYTES", 0)
    source = source_of(tmp_path / "a.txt", "x" * 20_000_000)
    tracemalloc.start()
    corpus = tokenize(source, Bytes())
    assert len(corpus.tokens.array) == 20_000_001
    assert pickle.loads(pickle.dumps(corpus)).tokens.array[-1] == ord("\n")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4_000_000


def test_the_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("ODDFLEET_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "oddfleet"


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ODDFLEET_CACHE", str(tmp_path / "file"))
    with pytest.raises(Error, match="Set ODDFLEET_CACHE"):
        cached("test", "key", lambda folder: None)
