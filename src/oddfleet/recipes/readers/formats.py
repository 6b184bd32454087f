"""Streams the records of JSON, JSON Lines, CSV, TSV, Parquet and Arrow files, each with its place in the file.

Text formats go through Python's own parsers, because those of Arrow and `datasets` misread them without a word. Their
CSV parser has no strict mode: a quotation mark that is never closed swallows all later rows. Their JSON parser fits all
records to one schema: inferred, it makes "2020-01-01" a timestamp; given, it loses `Text` beside `text`. It also
streams no array.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.recipes.readers import files

# One record of a file or a data set, checked and turned into a text or a conversation.
#
# Conversations of every kind come out as chat templates expect them: `messages`, with tool arguments as objects.

REPLIER = "assistant"
ChatMessage = dict[str, Any]

_ANSWERS = ("completion", "output", "response", "answer")
_AFTER_PROMPT = ("input", "context", "question")
_CONTENTS = {"content", "value", "tool_calls", "function_call"}
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "chatbot", "ai", "function_call"), REPLIER)


@dataclass(frozen=True)
class Chat:
    messages: list[ChatMessage]
    """Each has a `role` and a `content`."""
    trained: list[int]
    """The indices of the replies to learn."""
    where: str
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template, such as `tools`."""


@lru_cache
def plain_name(name: str) -> str:
    """A field's name without the case and spaces in which people differ."""
    return name.strip().casefold()


class Fields:
    """Which fields make a record of which kind. The first kind that fits a record counts."""

    advice = "Name the one that holds the text with --text-field, or give `messages`, or `prompt` and `completion`."

    def __init__(self, text: str = "text", only: str | None = None, refuses_held_out: bool = False) -> None:
        self.text = text
        self.key = [text, only, refuses_held_out]
        self._refused_splits = files.HELD_OUT_NAMES if refuses_held_out else ()
        kinds: dict[str, Iterable[tuple[str, ...]]] = {"messages": [("messages",)], "text": [(plain_name(text),)]}
        if text == "text" or only:  # Whoever names a field means it, and must hear if it is missing.
            kinds["sharegpt"] = [("conversations",), ("conversation",)]
            kinds["alpaca"] = product(["instruction"], _ANSWERS)
            kinds["prompt-completion"] = product(["prompt", "question", "input"], _ANSWERS)
        self._kinds = {names: kind for kind, choices in kinds.items() for names in choices if only in (None, kind)}

    def used(self, names: Iterable[str]) -> tuple[str, ...]:
        present = set(map(plain_name, names))
        return next(filter(present.issuperset, self._kinds), ())

    def kind_of(self, names: Iterable[str]) -> str | None:
        return self._kinds.get(self.used(names))

    def parse(self, record: Any, where: str) -> tuple[str, str | Chat]:
        """The record's kind, and its conversation or text. A blank record has an empty text."""
        if not isinstance(record, dict):
            raise Error(f'{where}: expected an object such as {{"{self.text}": "…"}}, but found {record!r:.40}.')
        values = _present(record)
        used = self.used(values)
        if not used and not self.used(record):
            found = ", ".join(record) or "none"
            raise Error(f"{where}: there is no field `{self.text}` or `messages`, only: {found}. {self.advice}")
        if "split" in values and plain_name(str(values["split"])) in self._refused_splits:
            raise Error(
                f"{where}: the `split` of this record is {values['split']}. Move such records to a file for "
                "--eval-data, or add --all-files to train on them."
            )
        kind = self._kinds.get(used, "text")
        if kind == "text":
            text = _text(values[used[0]], f"`{used[0]}`", where) if used else ""
            return kind, "" if text.isspace() else text
        try:
            return kind, _chat(values, used, where)
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise Error(f"{where}: this is no conversation of the kind `{kind}` ({error!r}). Mend it.") from None


def _present(record: dict[str, Any]) -> dict[str, Any]:
    """Without the empty fields. pandas writes those as NaN, the one value that differs from itself."""
    return {plain_name(name): value for name, value in record.items() if value not in (None, "") and value == value}


def _chat(values: dict[str, Any], used: tuple[str, ...], where: str) -> Chat:
    turns = _decoded(values[used[0]]) if len(used) == 1 else _turns_of_pair(values, *used)
    if not isinstance(turns, list):
        raise Error(f"{where}: `{used[0]}` must be a list, but is {turns!r:.40}.")
    parsed = [_message(_decoded(turn), number, where) for number, turn in enumerate(turns, 1)]
    answer = next((values[name] for name in _ANSWERS if name in values), None)
    if isinstance(answer, str) and parsed and parsed[-1][0]["role"] == "user":  # The last reply has its own field.
        parsed.append(_message(_turn(REPLIER, answer), len(parsed) + 1, where))
    system = values.get("system") or values.get("system_prompt")
    if system and not any(message["role"] == "system" for message, _ in parsed):
        parsed.insert(0, _message(_turn("system", system), 0, where))
    options = dict(_decoded(values.get("chat_template_kwargs", {})))
    if tools := _decoded(values.get("tools")):
        options["tools"] = [_decoded(tool) for tool in tools]
    is_unwanted = values.get("weight") == 0 or values.get("label") is False  # The second is KTO's bad example.
    trained = [index for index, (_, is_trained) in enumerate(parsed) if is_trained and not is_unwanted]
    return Chat([message for message, _ in parsed], trained, where, options)


def _turns_of_pair(values: dict[str, Any], question: str, answer: str) -> list[Any]:
    prompt = values[question]
    reply = values[answer]
    if isinstance(prompt, str) and _LIKE_TURNS.match(prompt):
        prompt = _decoded(prompt)
        reply = _decoded(reply) if _LIKE_TURNS.match(str(reply)) else reply
    turns = []
    for earlier in _decoded(values.get("history", [])):
        turns += [_turn("user", earlier[0]), _turn(REPLIER, *earlier[1:])] if isinstance(earlier, list) else [earlier]
    if isinstance(prompt, list):  # Replies in the prompt are only context.
        turns += [{**_decoded(turn), "weight": 0} for turn in prompt]
    else:
        parts = [prompt, *(values[name] for name in _AFTER_PROMPT if name in values and name != question)]
        turns.append(_turn("user", "\n\n".join(part for part in map(_scalar, parts) if part.strip())))
    return turns + (reply if isinstance(reply, list) else [_turn(REPLIER, _scalar(reply))])


def _turn(role: str, content: Any) -> ChatMessage:
    return {"role": role, "content": content}


def _scalar(value: Any) -> Any:
    """The answer to a sum is often stored as a number."""
    return str(value) if isinstance(value, int | float) else value


def _message(turn: Any, number: int, where: str) -> tuple[ChatMessage, bool]:
    """Also whether it is to be learned."""
    message = _present(turn) if isinstance(turn, dict) else {}
    if not (message.keys() & {"role", "from"}) or _CONTENTS.isdisjoint(map(plain_name, turn)):
        raise Error(f"{where}: message {number} needs a `role` and a `content`, but is {turn!r:.60}.")
    role = plain_name(_text(message.pop("from", message.get("role")), f"the role of message {number}", where))
    content = message.pop("value", message.get("content", ""))
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)  # Chat services also write a message as a list of parts.
    calls = message.pop("tool_calls", None) or message.pop("function_call", [])
    if role == "function_call":
        calls = content
        content = ""
    message |= {"role": _ROLES.get(role, role), "content": _text(content, f"the content of message {number}", where)}
    if calls := _decoded(calls):
        message["tool_calls"] = [_tool_call(_decoded(call)) for call in (calls if isinstance(calls, list) else [calls])]
    for name in message.keys() & {"reasoning", "thinking"}:
        message.setdefault("reasoning_content", message.pop(name))
    weight = message.pop("weight", message.get("loss", message.get("train", 1)))  # As ms-swift and Axolotl call it.
    if weight not in (0, 1):
        raise Error(f"{where}: the `weight` of message {number} must be 0 or 1, but is {weight!r:.20}.")
    return message, message["role"] == REPLIER and weight == 1


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    function = {"name": function["name"], "arguments": _decoded(function.get("arguments") or {})}
    return {**(call if "function" in call else {}), "type": "function", "function": function}


def _decoded(value: Any) -> Any:
    """Tables hold nested values as JSON text, and chat services do so with a tool's arguments."""
    return json.loads(value) if isinstance(value, str) else value


def _text(value: Any, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise Error(f"{where}: {what} must be a string, but is {value!r:.40}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{where}: {what} holds half a character, {value[error.start]!a}. Remove it.") from None
    return value.replace("\r\n", "\n")


Records = Iterator[tuple[str, Any]]

ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
MOST_TITLE_LINES = 20
MOST_JSON_VALUES = 10_000_000
_BATCH_ROWS = 64
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A file of one column has none: its commas and semicolons belong to the text.
_LIKE_JSON = re.compile(r"""[\s\[]*\{\s*["'][^"'\n]*["']\s*:""")
_BETWEEN_RECORDS = re.compile(r"[\s,]*\[?\s*\]?[\s,]*(\[\s*(?=\{))?")


def choose_reader(path: Path, start: str, fields: Fields) -> Callable[[Path, Fields], Records] | None:
    """None for plain text. Records are known by the file's `start` too, so that none is trained on as raw text."""
    suffix = Path(path.name.lower().removesuffix(".gz").removesuffix(".txt")).suffix
    if suffix in ARROW_SUFFIXES:
        return read_arrow
    lines = [line for line in start.splitlines() if line.strip()][:5]  # A title may stand above the records.
    is_like_json = _LIKE_JSON.match(start) or (len(lines) > 1 and all(map(_LIKE_JSON.match, lines[1:3])))
    if suffix in (".json", ".jsonl", ".ndjson", ".jl", ".jsonlines") or is_like_json:
        return read_json
    is_table = suffix in (".csv", ".tsv", ".tab", ".psv") or any(_names_columns(line, fields) for line in lines)
    return read_table if is_table else None


def _names_columns(line: str, fields: Fields) -> bool:
    """Several, of a known kind. Prose doesn't, since a space follows its commas."""
    rows = (line.replace('"', "").split(delimiter) for delimiter in _DELIMITERS if f"{delimiter} " not in line)
    return any(len(row) > 1 and fields.kind_of(row) for row in rows)


def read_json(path: Path, fields: Fields) -> Records:
    """Objects on a line each, indented, or in an array. Only one is in memory at a time."""
    decoder = json.JSONDecoder(strict=False)
    chunks = files.read_chunks(path)
    text = ""
    start = 0
    line = 1
    open_arrays = 0
    while True:
        position = _BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]  # It matches anywhere.
        line += text.count("\n", start, position)
        open_arrays += text.count("[", start, position) - text.count("]", start, position)
        where = f"{path}, line {line}"
        try:
            record, start = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # An error near the end of the text may only mean that the record goes on. Reading as much again keeps
            # the time linear.
            goes_on = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            more = "".join(islice(chunks, (len(text) - position) // files.CHUNK_CHARACTERS + 1)) if goes_on else ""
            if not more and position == len(text) and not open_arrays:
                return
            if not more:
                line += text.count("\n", position, error.pos)
                raise Error(
                    f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}). Give whole objects, "
                    "one after another or in an array."
                ) from None
            if len(text) - position > files.MOST_RECORD_CHARACTERS:
                raise files.too_large(where) from None
            text = text[position:] + more
            start = 0
            if sum(map(text.count, '{[",')) > MOST_JSON_VALUES:
                raise Error(
                    f"{where}: a record may have at most {MOST_JSON_VALUES:,} brackets, quotes and commas."
                ) from None
        except (RecursionError, ValueError) as error:
            raise Error(f"{where}: cannot read this JSON ({error}). A record may be nested 200 levels deep.") from None
        else:
            line += text.count("\n", position, start)
            yield where, record


def read_table(path: Path, fields: Fields) -> Records:
    """The rows below the header, in the first dialect that fits."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MOST_RECORD_CHARACTERS))
    found = _find_header(path, fields)
    if found is None:
        return
    lines_read, delimiter, header = found
    spaced = all(name.startswith(" ") for name in header[1:]) and len(header) > 1
    dialects: list[dict[str, Any]] = [{"skipinitialspace": spaced}]
    # Spreadsheets quote the cells of a TSV file. Most programs don't, and then a quotation mark is just text.
    dialects.append({"quoting": csv.QUOTE_NONE} if delimiter == "\t" else {"skipinitialspace": not spaced})
    names = [plain_name(name) for name in header]
    if twice := [name for name in fields.used(names) if names.count(name) > 1]:
        raise Error(f"{path}, line {lines_read}: two columns are named `{twice[0]}`. Rename one.")
    least = max(map(names.index, fields.used(names))) + 1
    for dialect in dialects:
        rows = partial(_rows, path, lines_read, range(least, len(names) + 1), {"delimiter": delimiter, **dialect})
        try:
            if delimiter == "\t":  # Only the whole file tells whether its cells are quoted.
                all(rows())
            for where, lines_read, row in rows():  # noqa: B007  The next dialect goes on from there.
                is_header_again = len(row) > 1 and row == header
                if not is_header_again:
                    yield where, dict(zip(names, row, strict=False))
            return
        except _Misfit:
            if dialect is dialects[-1]:
                raise


class _Misfit(Error):
    """The file does not parse in this dialect."""


def _find_header(path: Path, fields: Fields) -> tuple[int, str, list[str]] | None:
    """The line, delimiter and cells of the first row that names known columns, or None for a blank file."""
    lines = [
        line[: files.CHUNK_CHARACTERS].rstrip("\n") for line in islice(files.read_lines(path), 5 * MOST_TITLE_LINES)
    ]
    filled = [index for index, line in enumerate(lines) if line.strip(_DELIMITERS + " ")][:MOST_TITLE_LINES]
    for index, delimiter in product(filled, _DELIMITERS):
        cells = next(csv.reader([lines[index]], delimiter=delimiter))
        if not fields.kind_of([cell.strip().strip('"') for cell in cells]):
            continue
        below = [lines[each] for each in filled if each > index]
        if not "".join(cells[1:]).strip() and below and _names_columns(below[0], fields):
            continue  # The title is the word `Text`.
        above = [lines[each] for each in filled if each < index and not lines[each].startswith(("#", "sep="))]
        # A row of data may hold the word `text` too. It has numbers, or stands below a row that is built like it.
        rival = next(csv.reader(above[-1:], delimiter=delimiter), [])
        is_alike = len(rival) == len(cells) > 1 and all(rival[1:]) and rival[1][:1].isspace() == cells[1][:1].isspace()
        is_apart = index - 1 not in filled and index + 1 in filled
        if above and (any(cell.strip().isdigit() for cell in cells) or (is_alike and not is_apart)):
            break
        return index + 1, delimiter if len(cells) > 1 else _NO_DELIMITER, [cell.replace('"', "") for cell in cells]
    if not filled:
        return None
    raise Error(
        f"{path}, line {filled[0] + 1}: there is no column `{fields.text}` in the header {lines[filled[0]][:80]!r}. "
        f"Add a header, or remove the lines above it. {fields.advice}"
    )


def _rows(path: Path, skip: int, widths: range, dialect: dict[str, Any]) -> Iterator[tuple[str, int, list[str]]]:
    """Each row below the first `skip` lines, with its place and its last line."""
    reader = csv.reader(islice(files.read_lines(path), skip, None), strict=True, **dialect)
    where = f"{path}, line {skip + 1}"
    width = widths[-1]
    try:
        for row in reader:
            joined = "\t".join(row)
            if dialect["delimiter"] == "\t" and "\n" in joined:
                tabs = [each.count("\t") for each in joined.split("\n") if each.strip()]
                if len(tabs) > 1 and set(tabs) == {width - 1}:
                    raise csv.Error  # Whole rows, which two lone quotation marks have merged.
            if joined.strip().strip(_DELIMITERS):
                if len(row) < widths[0] or "".join(row[width:]).strip():
                    raise _Misfit(
                        f"{where}: the row has {len(row)} cells, but the header has {width}. Give it every column, "
                        f"and put text that holds {dialect['delimiter']!r} or a line break in double quotes."
                    )
                yield where, skip + reader.line_num, row
            where = f"{path}, line {skip + reader.line_num + 1}"
    except csv.Error as error:
        if "limit" in str(error):
            raise files.too_large(where) from None
        raise _Misfit(
            f"{where}: a quoted cell does not end where it should. Close its quotes, and write a quotation mark "
            'inside it as "".'
        ) from None


def read_arrow(path: Path, fields: Fields) -> Records:
    """Of a Parquet file, or an Arrow file or stream."""
    import pyarrow.parquet

    try:
        source = pyarrow.OSFile(str(path))
        if source.read_at(4, 0) == b"PAR1":
            parquet = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
                if group.total_byte_size > files.MOST_RECORD_CHARACTERS * max(group.num_rows, 1):
                    raise files.too_large(str(path))
            batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        elif source.read_at(4, 0) == b"ARRO":
            reader = pyarrow.ipc.open_file(pyarrow.memory_map(str(path)))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))
        slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
        yield from arrow_records(str(path), (row for each in slices for row in each.to_pylist()))
    except (pyarrow.ArrowException, OSError) as error:
        raise Error(f"{path} is not a whole Parquet or Arrow file ({error}). Copy or download it again.") from error


def arrow_records(name: str, rows: Iterable[dict[str, Any]]) -> Records:
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", {key: _without_nulls(value) for key, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, which a chat template would write out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
