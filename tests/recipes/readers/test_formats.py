"""The same content gives the same tokens, in whatever kind of record and file it comes."""

import csv
import gzip
import io
import json
import tracemalloc
from collections import Counter

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.config.errors import Error
from oddfleet.recipes.readers import files, formats
from oddfleet.recipes.readers.text import Bytes, open_text, tokenize
from tests.recipes.readers.test_text import read, read_file

PAIRS = [("When, then?", "2020-01-01"), ('Say "hi";\nplease', "  hi"), ("Zoë's sum", "4"), ("NA", "null")]
KINDS = {
    "messages": lambda q, a: {
        "id": 1,
        "messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}],
    },
    "sharegpt": lambda q, a: {"id": 1, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "pair": lambda q, a: {"prompt": q, "completion": a},
    "capitals": lambda q, a: {"Question": q, "ANSWER ": a},
    "turns and a text": lambda q, a: {"prompt": [{"role": "user", "content": q}], "completion": a},
    "pair of turns": lambda q, a: {
        "prompt": [{"role": "user", "content": q}],
        "completion": [{"role": "assistant", "content": a}],
    },
}


def table(records, delimiter=",", above="", between=(), line_end="\r\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end)
    writer.writerow(records[0])
    for record in records:
        writer.writerows([[v if isinstance(v, str) else json.dumps(v) for v in record.values()], *between])
    return above + text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def arrow_stream(records, path):
    rows = pa.Table.from_pylist(records)
    with pa.ipc.new_stream(path, rows.schema) as writer:
        writer.write_table(rows)


TEXTS = {
    "a.jsonl": json_lines,
    "a.jl": json_lines,
    "a.jsonl.txt": json_lines,
    "no-ending": json_lines,
    "lines.txt": json_lines,
    "array.json": lambda records: json.dumps(records, indent=2),
    "minified.json": json.dumps,
    "indented.jsonl": lambda records: "\n\n".join(json.dumps(record, indent=2) for record in records),
    "a.csv": table,
    "a.TSV": lambda records: table(records, "\t", line_end="\n"),
    "semicolons.csv": lambda records: table(records, ";", above="sep=;\nMy data;\n;\n", between=[[], ["", ""]]),
    "titled.csv": lambda records: table(records, above="Questions, with answers\n"),
    "from-excel.txt": lambda records: table([{k.strip(): v for k, v in each.items()} for each in records], "\t"),
    "titled.txt": lambda records: table([{"row id": 1} | each for each in records], "\t", above="My data\n\n"),
}
TABLES = {
    "a.parquet": lambda records, path: pa.parquet.write_table(pa.Table.from_pylist(records), path),
    "a.feather": lambda records, path: pa.feather.write_feather(pa.Table.from_pylist(records), path),
    "a.arrow": arrow_stream,
}


def save(path, records):
    if path.name in TABLES:
        TABLES[path.name](records, path)
    else:
        path.write_bytes(TEXTS[path.name](records).encode())
    return str(path)


def chats(path, records, **options):
    return list(open_text(save(path, records), **options)[0].read(Counter()))


def learned(corpus):
    return [corpus.tokens.array[start:stop].tobytes().decode() for start, stop in corpus.replies.array]


@pytest.mark.parametrize("name", [*TEXTS, *TABLES])
def test_every_kind_of_record_in_every_kind_of_file_gives_the_same_tokens(tmp_path, name):
    for kind, make in KINDS.items():
        corpus = tokenize(open_text(save(tmp_path / name, [make(*pair) for pair in PAIRS]))[0], Bytes())
        text = corpus.tokens.array.tobytes().decode()
        assert text == "".join(f"user:\n{question}\nassistant:\n{answer}\n" for question, answer in PAIRS), kind
        assert learned(corpus) == [f"{answer}\n" for _, answer in PAIRS], kind


def test_alpacas_input_system_and_history_are_kept(tmp_path):
    record = {"system": "Be brief", "history": [["a", "b"]], "instruction": "Add", "input": "2 2", "output": 4}
    (chat,) = chats(tmp_path / "a.jsonl", [record])
    assert [tuple(message.values()) for message in chat.messages] == [
        *[("system", "Be brief"), ("user", "a"), ("assistant", "b")],
        *[("user", "Add\n\n2 2"), ("assistant", "4")],
    ]


@pytest.mark.parametrize(
    ("record", "contents", "trained"),
    [
        ({"instruction": "a", "input": float("nan"), "output": "b"}, ["a", "b"], [1]),
        ({"system_prompt": "s", "question": "a", "response": "b"}, ["s", "a", "b"], [2]),
        ({"instruction": "Answer", "question": "a", "answer": 0}, ["Answer\n\na", "0"], [1]),
        ({"history": [{"role": "user", "content": "h"}], "prompt": "a", "response": "b"}, ["h", "a", "b"], [2]),
        ({"messages": [{"role": "user", "content": "a"}], "response": "b"}, ["a", "b"], [1]),
        ({"prompt": "a", "completion": "b", "weight": 0}, ["a", "b"], []),
        *(
            ({"conversations": [{"from": "gpt", "value": v, mark: v == "b"} for v in "ab"]}, ["a", "b"], [1])
            for mark in ("loss", "train")
        ),
    ],
)
def test_records_from_other_tools_lose_nothing_and_gain_nothing(tmp_path, record, contents, trained):
    (chat,) = chats(tmp_path / "a.jsonl", [record])
    assert ([message["content"] for message in chat.messages], chat.trained) == (contents, trained)


def test_messages_in_pythons_notation_are_not_trained_on_as_text(tmp_path):
    with pytest.raises(Error, match="line 2: this is no conversation"):
        chats(tmp_path / "a.csv", [{"prompt": str([{"role": "user", "content": "a"}]), "completion": "b"}])


def test_a_record_that_says_it_is_held_out_is_not_trained_on(tmp_path):
    records = [{"text": split, "Split": split} for split in ("train", "Test")]
    assert read(open_text(save(tmp_path / "a.csv", records), strict=False)[0]) == "train\nTest\n"
    with pytest.raises(Error, match=r"line 3: the `split` of this record is Test.*--all-files"):
        read(open_text(str(tmp_path / "a.csv"))[0])
    for name, record in zip(("train.jsonl", "test.jsonl"), records, strict=True):
        (tmp_path / name).write_text(json.dumps(record))
    (tmp_path / "a.csv").unlink()
    assert list(map(read, open_text(str(tmp_path)))) == ["train\n", "Test\n"]


def test_a_completion_that_is_labelled_as_bad_is_not_learned(tmp_path):
    records = [{"prompt": "a", "completion": text, "label": text == "good"} for text in ("good", "bad")]
    assert learned(tokenize(open_text(save(tmp_path / "a.jsonl", records))[0], Bytes())) == ["good\n"]


def test_records_of_two_kinds_say_so_and_can_be_chosen(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"instruction": "a", "output": "b", "text": "a b"}])
    assert "--records alpaca" in str(tokenize(open_text(path)[0], Bytes()).notes)
    assert learned(tokenize(open_text(path, kind="alpaca")[0], Bytes())) == ["b\n"]
    with pytest.raises(Error, match="no field `txet`"):
        read(open_text(path, "txet")[0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_keep_their_own_arguments_in_every_spelling(tmp_path, name):
    def calls(*records):
        return [chat.messages[0]["tool_calls"] for chat in chats(tmp_path / name, list(records))]

    def reply(function):
        call = {"type": "function", "function": function}
        return {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}

    functions = [{"name": "add", "arguments": {"a": 1}}, {"name": "greet", "arguments": {"who": "you"}}]
    expected = [[{"type": "function", "function": function}] for function in functions]
    assert calls(*map(reply, functions)) == expected
    assert calls(*(reply(each | {"arguments": json.dumps(each["arguments"])}) for each in functions)) == expected
    assert (
        calls(*({"conversations": [{"from": "function_call", "value": json.dumps(f)}]} for f in functions)) == expected
    )


def test_without_a_template_reasoning_and_calls_are_learned_and_weightless_replies_are_not(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    messages = [
        {"role": "assistant", "content": "bad", "weight": 0},
        {"role": "assistant", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]
    records = [{"messages": messages}, {"messages": messages[:1]}, {"prompt": "unanswered", "completion": ""}]
    corpus = tokenize(open_text(save(tmp_path / "a.jsonl", records))[0], Bytes())
    assert learned(corpus) == [f"<think>hm</think>\n{json.dumps(call)}\n"]
    assert corpus.notes == {
        "records of the kind `messages`": 2,
        "conversations dropped, which have no reply to learn": 1,
        "blank records skipped": 1,
    }


@given(st.lists(st.text('ab "\\\n{}[],', min_size=1).filter(str.strip), min_size=1), st.integers(1, 40), st.booleans())
def test_json_reads_the_same_wherever_its_chunks_end(tmp_path_factory, texts, chunk, is_array):
    records = [{"text": text, "more": [1.5e10, None, True, "é"]} for text in texts]
    path = tmp_path_factory.getbasetemp() / "chunked.json"
    path.write_text(json.dumps(records, indent=1) if is_array else json_lines(records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK_CHARACTERS", chunk)
        assert [record for _, record in formats.read_json(path, None)] == records


@pytest.mark.parametrize(
    "content",
    [
        "id,type,content\n0,text,Hello\n",
        "id,type,content\n\nx,text,Hello\n\ny,text,There\n",
        ",type\n0,text\n",
        "who;type;content\nann;image;a\nbob;text;Hello\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(Error, match=r"line 1: there is no column `text`.*--text-field"):
        read_file(tmp_path / "a.csv", content)


def test_spaces_belong_to_a_cell_unless_the_header_has_them_too(tmp_path):
    assert read_file(tmp_path / "a.csv", "id,text\n1,    return x\n") == "    return x\n"
    assert read_file(tmp_path / "a.csv", 'id, text\n1, "a, b"\n2, c\n') == "a, b\nc\n"
    assert read_file(tmp_path / "a.csv", 'id,text\n1,"a\nb"\n\n2, "c, d"\n3,e\n') == "a\nb\nc, d\ne\n"


@pytest.mark.parametrize("between", ["", "\n"])
def test_lone_quotation_marks_merge_no_rows_of_a_tsv(tmp_path, between):
    content = f'id\ttext\n1\t"Open\n{between}2\tplain\n3\tfive inch"\n'
    assert read_file(tmp_path / "a.tsv", content) == '"Open\nplain\nfive inch"\n'


def test_prose_that_begins_with_a_columns_name_stays_prose(tmp_path):
    assert read_file(tmp_path / "a.txt", "Text, they say, is all\n") == "Text, they say, is all\n"


def test_a_long_text_is_read_whole_though_the_sample_ends_inside_a_character(tmp_path):
    for padding in range(3):
        text = "a" * padding + "今天天气很好。" * 2000 + "\n"
        assert read_file(tmp_path / "a.txt", text) == text


def test_a_cell_of_70_megabytes_loads(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1," + "a" * 70_000_000)
    assert len(tokenize(open_text(str(tmp_path / "a.csv"))[0], Bytes()).tokens.array) == 70_000_001


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("a.jsonl.gz", '{"text": "', "a", "at most 1,000,000 characters"),
        ("a.json.gz", '[{"text": [', "{},", "brackets"),
        ("a.json.gz", '{"text": [', "0.5,", "commas"),
        ("a.json.gz", '{"text": ', "[", "nested"),
        ("a.csv.gz", "text\n", "a", "at most 1,000,000 characters"),
        ("a.csv.gz", "", "a", "at most 1,000,000 characters"),
    ],
)
def test_an_endless_record_is_refused_without_being_read(tmp_path, monkeypatch, name, start, filler, message):
    monkeypatch.setattr(files, "MOST_RECORD_CHARACTERS", 10**6)
    monkeypatch.setattr(formats, "MOST_JSON_VALUES", 100_000)
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + gzip.compress(filler.encode() * 10**6) * 1000)
    source = open_text(str(tmp_path / name))[0]
    tracemalloc.start()
    with pytest.raises(Error, match=message):
        read(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 10**6


def test_a_damaged_parquet_file_is_refused(tmp_path):
    with pytest.raises(Error, match="not a whole Parquet"):
        read_file(tmp_path / "a.parquet", b"PAR1 and no more")


def folder_of(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return str(folder)


@pytest.mark.parametrize(
    ("training", "held_out", "unused"),
    [
        (["TrainSet.txt"], ["TestSet.txt"], []),
        (["data/train-00000-of-00001-a1f.txt"], ["data/test-00000-of-00001-b2e.txt"], []),
        (["training_data/a.txt"], ["val_set/a.txt"], ["test/a.txt"]),
        (["train_news.txt", "train_poems.txt"], ["test.txt"], []),
        (["wikiTrain.txt"], ["wikiTest.txt"], []),
        (["train.txt"], ["held_out.txt"], []),
        (["training_data/train.txt"], ["training_data/test.txt"], []),
        (["train/a.txt", "train/test.txt"], ["val/a.txt"], []),
        (["de/train.txt", "en/train.txt"], ["en/dev.txt"], []),
        (["dev-diary.txt", "ideas.txt", "latest.txt", "training-plan.txt"], [], []),
    ],
)
def test_clear_splits_are_found_and_notes_are_just_notes(tmp_path, training, held_out, unused):
    sources = open_text(folder_of(tmp_path, *training, *held_out, *unused))
    assert [read(source).split() if source else [] for source in sources] == [training, held_out]


@pytest.mark.parametrize(
    "names",
    [
        ["notes.txt", "test.txt", "train.txt"],
        ["dev-diary.txt", "test-results.txt", "training-plan.txt"],
        ["notes.txt", "test_clean.txt", "train.txt"],
        ["devtest.txt", "train.txt"],
        ["tests.txt", "train.txt"],
        ["mytest.txt", "mytrain.txt"],
        ["wiki.txt", "wiki_test.txt"],
        ["test.txt", "valid.txt"],
        ["corpus.markdown", "test.markdown"],
    ],
)
def test_unclear_splits_are_named_with_the_ways_to_choose(tmp_path, names):
    with pytest.raises(Error, match=r"holds .*test.*--eval-data, or add --all-files"):
        open_text(folder_of(tmp_path, *names))
    assert read(open_text(str(tmp_path), strict=False)[0]).split() == names


def test_a_local_data_set_is_cached_in_private(tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setenv("ODDFLEET_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    for text in ("first", "rewritten"):
        save(tmp_path / "data" / "a.jsonl", [{"text": text}])
        assert read(open_text(f"hf:{tmp_path / 'data'}")[0]) == f"{text}\n"
    (entry,) = tmp_path.glob("cache/*/datasets-*/")
    assert any(entry.rglob("*.arrow"))
    assert not entry.stat().st_mode & 0o077


def test_held_out_data_inside_the_training_folder_is_not_trained_on(tmp_path):
    source, _ = open_text(folder_of(tmp_path, "a.txt", "b.txt"), without=str(tmp_path / "b.txt"))
    assert read(source) == "a.txt\n"


def test_a_saved_data_set_loads_as_a_folder_and_its_test_split_alone_is_refused(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "both")
    assert list(map(read, open_text(str(tmp_path / "both")))) == ["train\n", "test\n"]
    datasets.DatasetDict({"test": splits["test"]}).save_to_disk(tmp_path / "one")
    with pytest.raises(Error, match=r"only: test.*--all-files"):
        open_text(f"hf:{tmp_path / 'one'}")
