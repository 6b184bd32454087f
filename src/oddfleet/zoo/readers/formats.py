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
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.decoding import CHUNK_CHARACTERS, MOST_RECORD_CHARACTERS, read_chunks, read_lines, too_large
from oddfleet.zoo.readers.records import Fields, plain_name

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
    decoder, chunks = json.JSONDecoder(strict=False), read_chunks(path)
    text, start, line, open_arrays = "", 0, 1, 0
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
            more = "".join(islice(chunks, (len(text) - position) // CHUNK_CHARACTERS + 1)) if goes_on else ""
            if not more and position == len(text) and not open_arrays:
                return
            if not more:
                line += text.count("\n", position, error.pos)
                raise Error(
                    f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}). Give whole objects, "
                    "one after another or in an array."
                ) from None
            if len(text) - position > MOST_RECORD_CHARACTERS:
                raise too_large(where) from None
            text, start = text[position:] + more, 0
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
    csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_CHARACTERS))
    if (found := _find_header(path, fields)) is None:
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
    lines = [line[:CHUNK_CHARACTERS].rstrip("\n") for line in islice(read_lines(path), 5 * MOST_TITLE_LINES)]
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
    reader = csv.reader(islice(read_lines(path), skip, None), strict=True, **dialect)
    where, width = f"{path}, line {skip + 1}", widths[-1]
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
            raise too_large(where) from None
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
                if group.total_byte_size > MOST_RECORD_CHARACTERS * max(group.num_rows, 1):
                    raise too_large(str(path))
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
