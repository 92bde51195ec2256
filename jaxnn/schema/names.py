"""Matching column names, and formatting messages."""

from collections.abc import Hashable, Mapping, Sequence
from difflib import get_close_matches

from jaxnn.schema.parsing import fold_cell


def match_names(names: Sequence[Hashable], expected: Sequence[Hashable]) -> list[Hashable]:
    """Return `names`, with the spelling in `expected` where only case or whitespace differs."""
    exact_matches = set(names) & set(expected)
    unmatched = {fold_cell(name): name for name in expected if name not in exact_matches}
    return [n if n in exact_matches else unmatched.pop(fold_cell(n), n) for n in names]


def suggest_name(name: str, candidates: Sequence[Hashable]) -> str:
    """Return a message suffix with the candidate closest to `name`, or "" if none is close."""
    by_folded_name = {str(candidate).casefold(): candidate for candidate in candidates}
    matches = get_close_matches(name.casefold(), by_folded_name, 1)
    return f"; did you mean {by_folded_name[matches[0]]!r}?" if matches else ""


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    """Format the first `max_count` items, followed by the number of those omitted."""
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(map(repr, items[:max_count])) + suffix


def format_column_label(names: Sequence[Hashable] | None, index: int) -> str:
    return f"column {names[index]!r}" if names else f"column {index}"


def select_notes(conditions: Mapping[str, object], subject: str = "") -> list[str]:
    """Return each key of `conditions` whose value is true, after `subject`."""
    return [f"{subject} {note}".lstrip() for note, applies in conditions.items() if applies]
