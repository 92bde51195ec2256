"""Numbers, notes and tables as text."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape


def escape_control_characters(text: str) -> str:
    """Return `text` in a form that cannot move a terminal's cursor or start a new line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float) -> str:
    if not math.isfinite(value):
        return "n/a"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"


def format_note(note: str) -> str:
    return f"Note: {note}."


def format_text_table(records: Sequence[Mapping[str, object]]) -> list[str]:
    """Return a line with the keys of `records`, and a line for each, with the columns aligned."""
    rows: list[Iterable[object]] = [records[0].keys(), *(record.values() for record in records)]
    cell_rows = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cell_rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cell_rows]


def format_paragraphs(paragraphs: Iterable[str]) -> str:
    """Return plain text as escaped HTML paragraphs."""
    return "".join(f"\n<p>{escape(paragraph)}</p>" for paragraph in paragraphs)
