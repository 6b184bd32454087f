"""One record of JSON Lines, CSV or a data set, checked and turned into a text or a conversation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oddfleet.spec.errors import Error

REPLIER = "assistant"


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]
    """Each has a `role` and a `content`, and at least one is a reply."""
    where: str


def plain_name(name: object) -> str:
    """A field's name without the case and spaces in which people differ."""
    return str(name).strip().casefold()


def find_field(names: Iterable[str], wanted: str) -> str | None:
    matches = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in matches else next(iter(matches), None)


def parse_record(record: Any, field: str, where: str) -> str | Chat:
    """The record's conversation, or else its text, which is empty if the field is null."""
    if not isinstance(record, Mapping):
        raise Error(f'{where}: expected an object such as {{"{field}": "…"}}, but found {record!r:.40}.')
    if (name := find_field(record, "messages")) and record[name] is not None:
        return _parse_chat(record[name], where)
    if (name := find_field(record, field)) is None:
        raise Error(
            f"{where}: there is no field `{field}` or `messages`, only: {', '.join(record) or 'none'}. "
            "Name the one that holds the text with --text-field."
        )
    return "" if record[name] is None else _parse_text(record[name], f"`{name}`", where)


def _parse_chat(messages: Any, where: str) -> Chat:
    if not isinstance(messages, list):
        raise Error(f"{where}: `messages` must be a list, but is {messages!r:.40}.")
    parsed = []
    for number, message in enumerate(messages, 1):
        fields = {plain_name(name): value for name, value in message.items()} if isinstance(message, Mapping) else {}
        if not {"role", "content"} <= fields.keys():
            raise Error(f"{where}: message {number} needs a `role` and a `content`, but is {message!r:.60}.")
        role = _parse_text(fields["role"], f"the role of message {number}", where)
        content = _parse_text(_join_parts(fields["content"]), f"the content of message {number}", where)
        parsed.append({"role": plain_name(role), "content": content})
    if not any(message["role"] == REPLIER for message in parsed):
        raise Error(f"{where}: no message has the role `{REPLIER}`, so there is no reply to learn. Add one.")
    return Chat(parsed, where)


def _join_parts(content: Any) -> Any:
    """Chat services also write a message as a list of parts."""
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return content


def _parse_text(value: Any, what: str, where: str) -> str:
    if not isinstance(value, str):
        raise Error(f"{where}: {what} must be a string, but is {value!r:.40}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{where}: {what} holds half a character, {value[error.start]!a}. Remove it.") from None
    return value.replace("\r\n", "\n")
