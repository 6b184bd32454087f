"""One record of a file or a data set, checked and turned into a text or a conversation.

Conversations of every kind come out as chat templates expect them: `messages`, with tool arguments as objects.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.files import HELD_OUT_NAMES

REPLIER = "assistant"
Message = dict[str, Any]

_ANSWERS = ("completion", "output", "response", "answer")
_AFTER_PROMPT = ("input", "context", "question")
_CONTENTS = {"content", "value", "tool_calls", "function_call"}
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']""")
_ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "chatbot", "ai", "function_call"), REPLIER)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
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
        self._refused_splits = HELD_OUT_NAMES if refuses_held_out else ()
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
    prompt, reply = values[question], values[answer]
    if isinstance(prompt, str) and _LIKE_TURNS.match(prompt):
        prompt, reply = _decoded(prompt), _decoded(reply) if _LIKE_TURNS.match(str(reply)) else reply
    turns = []
    for earlier in _decoded(values.get("history", [])):
        turns += [_turn("user", earlier[0]), _turn(REPLIER, *earlier[1:])] if isinstance(earlier, list) else [earlier]
    if isinstance(prompt, list):  # Replies in the prompt are only context.
        turns += [{**_decoded(turn), "weight": 0} for turn in prompt]
    else:
        parts = [prompt, *(values[name] for name in _AFTER_PROMPT if name in values and name != question)]
        turns.append(_turn("user", "\n\n".join(part for part in map(_scalar, parts) if part.strip())))
    return turns + (reply if isinstance(reply, list) else [_turn(REPLIER, _scalar(reply))])


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _scalar(value: Any) -> Any:
    """The answer to a sum is often stored as a number."""
    return str(value) if isinstance(value, int | float) else value


def _message(turn: Any, number: int, where: str) -> tuple[Message, bool]:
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
        calls, content = content, ""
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
