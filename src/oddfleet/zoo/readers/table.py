"""Reads one column of a CSV or TSV file, a row at a time.

The header is the first row that names the column, and the delimiter is the one under which it does.
"""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.decoding import read_lines
from oddfleet.zoo.readers.records import plain_name

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"
"""A file of one column has none: its commas and semicolons belong to the text."""
MOST_TITLE_LINES = 20
MOST_CELL_CHARACTERS = 2**26


def read_column(path: Path, field: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))
    if (found := _find_header(path, field)) is None:
        return
    header_line, delimiter, header = found
    column = header.index(plain_name(field))
    if header.count(header[column]) > 1:
        raise Error(f"{path}, line {header_line}: two columns are named `{field}`. Rename one.")
    # Spreadsheets quote the cells of a TSV file. Most programs don't, and then a quotation mark is just text.
    quoted = delimiter != "\t" or _is_well_quoted(path, header_line, delimiter)
    for line, row in _rows(path, header_line, delimiter, quoted=quoted):
        if not "".join(row).strip() or (len(row) == len(header) > 1 and list(map(plain_name, row)) == header):
            continue
        if len(row) <= column or "".join(row[len(header) :]).strip():
            raise Error(
                f"{path}, line {line}: the row has {len(row)} cells, but the header has {len(header)}. "
                f"Give it every column, and put text that holds {delimiter!r} or a line break in double quotes."
            )
        yield row[column]


def _find_header(path: Path, field: str) -> tuple[int, str, list[str]] | None:
    """The header's line, delimiter and names, or None for a blank file."""
    filled = ((number, line.strip("\n")) for number, line in enumerate(read_lines(path), 1) if line.strip())
    lines = list(islice(filled, MOST_TITLE_LINES))
    for number, line in lines:
        for delimiter in DELIMITERS:
            names = [plain_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if plain_name(field) in names:
                return number, delimiter if len(names) > 1 else NO_DELIMITER, names
    if not lines:
        return None
    raise Error(
        f"{path}, line {lines[0][0]}: there is no column `{field}` in the header {lines[0][1][:80]!r}. "
        "Add a header, or name the column that holds the text with --text-field."
    )


def _is_well_quoted(path: Path, header_line: int, delimiter: str) -> bool:
    try:
        for _ in csv.reader(islice(read_lines(path), header_line, None), delimiter=delimiter, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _rows(path: Path, header_line: int, delimiter: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts."""
    reader = csv.reader(
        islice(read_lines(path), header_line, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = header_line + 1
    try:
        for row in reader:
            yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error:
        raise Error(
            f"{path}, line {line}: a quoted cell does not end where it should. "
            'Close its quotes, and write a quotation mark inside it as "".'
        ) from None
