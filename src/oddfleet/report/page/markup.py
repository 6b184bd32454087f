"""HTML in which text stays text: whatever is not `Html` is escaped, as a child and as an attribute."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup that is safe as it is. Any operation on it gives a plain string, which is escaped again."""


def join(children: Iterable[object]) -> Html:
    """`None` adds nothing."""
    return Html("".join(c if isinstance(c, Html) else escape(str(c)) for c in children if c is not None))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`tag("p.note.wide", …)` has two classes. In an attribute's name `_` stands for `-`, and `None` leaves it out."""
    name, *classes = name.split(".")
    given = {"class": " ".join(filter(None, classes)) or None, **attributes}
    pairs = "".join(f' {key.replace("_", "-")}="{escape(str(v))}"' for key, v in given.items() if v is not None)
    return Html(f"<{name}{pairs}>{join(children)}</{name}>")


def colour(index: int) -> str:
    """Of a run or a rank."""
    return f"--c:var(--c{index % 8})"


def key(label: str, style: str, kind: str = "") -> Html:
    """An entry of a legend."""
    return tag("span.key", tag(f"i.{kind}", style=style), tag("span", label))


def legend(keys: Iterable[object]) -> Html:
    return tag("div.legend", *keys)


def card(title: str, *children: object, wide: bool = False) -> Html:
    return tag(f"figure.card.{'wide' * wide}", tag("figcaption", title), *children)


def note(text: str) -> Html:
    return tag("p.note", text)


def section(title: str, *cards: Html | None, above: Html | None = None) -> Html | None:
    return tag("section", tag("h2", title), above, tag("div.cards", *cards)) if any(cards) else None


def folded(title: str, text: str) -> Html | None:
    return tag("details", tag("summary", title), tag("pre", text.strip("\n"))) if text.strip() else None


def table(header: Sequence[str], rows: Sequence[Sequence[object]], figures: Sequence[str] = ()) -> Html:
    """Empty columns are left out, and those named in `figures` are set flush right."""
    shown = [(index, "figure" * (name in figures)) for index, name in enumerate(header) if any(r[index] for r in rows)]
    head = tag("tr", *(tag(f"th.{kind}", header[index]) for index, kind in shown))
    body = (tag("tr", *(tag(f"td.{kind}", row[index]) for index, kind in shown)) for row in rows)
    return tag("div.scrolls", tag("table", tag("thead", head), tag("tbody", *body)))
