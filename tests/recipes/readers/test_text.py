import gzip
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.config.errors import Error
from oddfleet.recipes.readers import text as text_module
from oddfleet.recipes.readers.text import Bytes, open_text, passages, tokenize

DOCUMENTS = 'Café, at nine\nsaid "no"; left\n'
FILES = {
    "a.txt": DOCUMENTS,
    "a.jsonl": '{"text": "Café, at nine"}\n{"text": "said \\"no\\"; left"}\n',
    "a.csv": 'id,text\n1,"Café, at nine"\n2,"said ""no""; left"\n',
    "a.tsv": 'text\tid\nCafé, at nine\t1\nsaid "no"; left\t2\n',
}
SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(source):
    return tokenize(source, Bytes()).tokens.array.tobytes().decode()


def read_file(path, content, field="text"):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read(open_text(str(path), field)[0])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, saving):
    assert read_file(tmp_path / name, SAVINGS[saving](FILES[name])) == DOCUMENTS


@pytest.mark.parametrize(
    "text",
    ["一个 人\n二\n", "Привет, мир\n", "नमस्ते दुनिया\n", "1;%%$#@ {}[]\n" * 9, " " + "😀" * 5000 + "\n"],
    ids=range(5),
)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_recognised_in_any_script(tmp_path, text, encoding):
    assert read_file(tmp_path / "a.txt", text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id;TEXT \n\n1;Café, at nine\n;\n2;"said ""no""; left"\n'),
        ("a.csv", 'sep=;\nMy notes\n\nid;Text\n1;Café, at nine;;\nid;Text\n2; "said ""no""; left"\n'),
        ("a.csv", 'text\nCafé, at nine\n"said ""no""; left"\n'),
        ("a.JSONL", '\n{"Text": "Café, at nine"}\n \n{"text": null}\n{"text": "said \\"no\\"; left"}\n\n'),
        ("a.csv", 'Text,\n\nid,text\n1,"Café, at nine"\n2,"said ""no""; left"\n'),
        ("a.json", '[\n  {"text": "Café, at nine"},\n  {"text": "said \\"no\\"; left"}\n]'),
    ],
)
def test_records_read_the_same_however_they_were_typed(tmp_path, name, content):
    assert read_file(tmp_path / name, content) == DOCUMENTS


def test_a_tsv_without_quoting_keeps_its_quotation_marks(tmp_path):
    assert read_file(tmp_path / "a.tsv", 'id\ttext\n1\t"No," he said\n') == '"No," he said\n'


def test_another_field_can_hold_the_text(tmp_path):
    assert read_file(tmp_path / "a.csv", "text,body\nno,yes\n", field="body") == "yes\n"
    assert read(open_text(str(tmp_path / "a.csv"))[0]) == "no\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "a.txt is empty"),
        ("a.txt", " \n\n", "a.txt is empty"),
        ("a.csv", "id,text\n", "a.csv is empty"),
        ("a.txt", bytes(range(256)), "a.txt is a binary file"),
        ("a.txt", bytes(1000), "a.txt is a binary file"),
        ("a.txt", "one line\nand so\0\nmore\n", "a.txt, line 2: a NUL"),
        ("a.txt", "line\n" * 20_000 + "\0", "a.txt, line 20001: a NUL"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "a.txt, line 2: the text is not valid UTF-8"),
        ("a.txt", ("one\n" * 5000).encode("utf-16")[:-1], "a.txt is not whole UTF-16"),
        ("a.txt.gz", gzip.compress(b"words " * 100)[:-9], "a.txt.gz is a damaged gzip"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": }\n', "a.jsonl, line 3, column 10: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"},\n', "a.json, line 3, column 1: not valid JSON"),
        ("a.txt", 'My export\n\n{"text": "a"}\n{"text": "b"}\n', "a.txt, line 1, column 1: not valid JSON"),
        ("a.txt", '[[{"role": "user", "content": "a"}]]', "line 1: there is no field `text`"),
        ("a.tab", "id\tbody\n1\ta\n", "there is no column `text`"),
        ("a.txt", "Très bien, merci\n\n".encode("cp1252"), "a.txt, line 1: the text is not valid UTF-8"),
        ("a.jsonl", '{"body": "a"}\n', "line 1: there is no field `text` or `messages`, only: body"),
        ("a.jsonl", '{"text": 3}\n', "line 1: `text` must be a string"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: `text` holds half a character"),
        ("a.jsonl", '"a"\n', "line 1: expected an object"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: no message has the role `assistant`"),
        ("a.jsonl", '{"messages": [{"from": "gpt"}]}', "line 1: message 1 needs a `role`"),
        ("a.jsonl", '{"text": "a"}\n{"messages": [{"role": "assistant", "content": "b"}]}', "mixes .* line 2"),
        ("a.csv", "id,body\n1,a\n", "a.csv, line 1: there is no column `text`"),
        ("a.csv", "Text,text\na,b\n", "line 1: two columns"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: the row has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a quoted cell"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(Error, match=message):
        read_file(tmp_path / name, content)


def test_a_missing_path_a_pipe_and_a_folder_without_text_are_refused(tmp_path):
    with pytest.raises(Error, match="There is no file or folder"):
        open_text(str(tmp_path / "missing"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(Error, match="is a pipe"):
        open_text(str(tmp_path / "pipe"))
    with pytest.raises(Error, match="holds no text files"):
        open_text(str(tmp_path))


def test_a_folder_is_read_in_order_without_its_stray_files(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    for name in ("b/two.md", "a.txt", ".DS_Store", "Thumbs.db", "a.txt~", "README.md"):
        (tmp_path / name).write_text(name)
    (tmp_path / "cover.png").write_bytes(bytes(range(256)))
    source, held_out = open_text(str(tmp_path))
    assert (read(source), held_out) == ("a.txt\nb/two.md\n", None)
    assert "cover.png" in caplog.text


def test_files_named_for_splits_are_used_as_such(tmp_path):
    for split in ("train", "valid", "test"):
        (tmp_path / f"wiki.{split}.tokens").write_text(split)
    assert list(map(read, open_text(str(tmp_path)))) == ["train\n", "valid\n"]


@settings(derandomize=True, max_examples=200, database=None)
@given(st.lists(st.text("ab \n", max_size=30), max_size=5))
def test_passages_are_bounded_and_join_to_the_document(chunks):
    chunks = ["x", *chunks]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "CHUNK_CHARACTERS", 8)
        parts = list(passages(chunks))
    words = "".join(chunks).split()
    assert "".join(part.text for part in parts) == "".join(chunks)
    assert max(len(part.text) for part in parts) <= 8
    assert [part.is_first for part in parts] == [part.is_last for part in reversed(parts)]
    assert [part.is_first for part in parts] == [True] + [False] * (len(parts) - 1)
    if max(map(len, words)) < 4 and "  " not in "".join(chunks).replace("\n", " "):
        assert [word for part in parts for word in part.text.split()] == words


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(Error, match=r'pip install "\.\[hf\]"'):
        open_text("hf:some/name")


def test_readers_and_options_do_not_import_torch():
    modules = "oddfleet.recipes.readers.text, oddfleet.recipes.readers.images, oddfleet.recipes.tasks.options"
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; exit('torch' in sys.modules)"]).returncode == 0
    )
