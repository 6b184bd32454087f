"""Reads JSON Lines a record at a time. A file that holds one JSON array is read too, but whole."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.decoding import read_chunks, read_lines
from oddfleet.zoo.readers.records import Chat, parse_record


def read_jsonl(path: Path, field: str) -> Iterator[str | Chat]:
    lines = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.startswith("["):
            for place, record in enumerate(_parse("".join(read_chunks(path)), path, 1), 1):
                yield parse_record(record, field, f"{path}, record {place}")
            return
        yield parse_record(_parse(line, path, number), field, f"{path}, line {number}")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise Error(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON Lines has one whole object on each line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise Error(f"{path}, line {first_line}: cannot read this JSON ({error}).") from None
