"""The type of a column: its kind, missing values, number and date formats, and levels."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import isnan, nan
from numbers import Real
from typing import Any

from jaxnn.schema import parsing
from jaxnn.schema.parsing import ColumnKind, ParsedCell

UNSEEN_CODE, MISSING_CODE = -1, -2  # the codes of cells that match no level

# The key of each field of `Column` in model files and in a frame's `attrs`.
_FIELDS_BY_STORED_KEY = {
    "kind": "kind",
    "declared": "is_declared",
    "missing": "missing_values",
    "decimal": "decimal",
    "day_first": "day_first",
    "date_format": "date_format",
    "zoned": "has_time_zone",
    "symbol": "symbol",
    "percent": "has_percent_scale",
    "levels": "levels",
    "exact": "has_exact_decimals",
    "words": "has_text_features",
}


def _fold_level(cell: object) -> str | None:
    return None if parsing.strip_cell(cell) in parsing.MISSING_LITERALS else parsing.fold_cell(cell)


# A cell is compared with the levels under each of these keys in turn, from strict to loose.
_LEVEL_KEYS = (parsing.format_cell, parsing.strip_cell, _fold_level, parsing.canonicalize_value)


@dataclass(frozen=True)
class Column:
    """How the cells of a column are parsed. A field that is None has not been determined."""

    kind: ColumnKind | None = None
    is_declared: bool = False  # whether the user specified `kind`
    missing_values: tuple[str, ...] = ()  # in addition to the built-in literals
    decimal: str | None = None
    day_first: bool | None = None
    date_format: str | None = None
    has_time_zone: bool | None = None
    symbol: str | None = None  # the currency, unit or percent sign on its numbers
    has_percent_scale: bool | None = None  # True if 12% is 12, and False if it is 0.12
    # By descending frequency. A boolean column has levels if its cells were words.
    levels: tuple[str | None, ...] = ()
    # Whether 3.10 is another level than 3.1. Model files of versions 1 and 2 have False.
    has_exact_decimals: bool = False
    has_text_features: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, under their stored keys."""
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, name in _FIELDS_BY_STORED_KEY.items()
            if (value := getattr(self, name)) != getattr(Column, name)
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Column:
        fields: dict[str, Any] = {
            _FIELDS_BY_STORED_KEY[key]: tuple(value) if isinstance(value, list) else value
            for key, value in stored.items()
        }
        return Column(**fields)

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "raw")

    @cached_property
    def missing_numbers(self) -> list[float]:
        """`missing_values` as numbers, so that "-9" also matches -9.0."""
        numbers = (self.get_number(parsing.parse_cell(text)) for text in self.missing_values)
        return [number for number in numbers if not isnan(number)]

    @cached_property
    def accepts_floats(self) -> bool:
        """Whether every float is valid in this column and needs no conversion."""
        return not (self.is_text or self.kind == "date" or self.missing_values)

    def is_missing(self, cell: object) -> bool:
        """Return whether `cell` is one of `missing_values`."""
        return bool(self.missing_values) and parsing.strip_cell(cell) in self.missing_values

    def parse_cell(self, cell: object) -> ParsedCell:
        """Parse `cell`, applying the missing values, date format and kind that the user gave."""
        parsed = parsing.MISSING_CELL if self.is_missing(cell) else parsing.parse_cell(cell)
        if self.date_format and parsed.kind != "missing" and isinstance(cell, str | Real):
            if formatted := parsing.parse_with_format(cell, self.date_format):
                return formatted
            if parsed.kind == "date" and parsed.marks and "%d" in self.date_format:
                return ParsedCell("date")  # invalid, because it contradicts the format
        match self.is_declared and self.kind, parsed.kind:
            case "date", "number":
                return parsing.parse_serial_date(parsed) or parsed
            case "number", "text" | "time":
                return parsing.parse_quantity(cell) or parsed
        return parsed

    def get_number(self, parsed: ParsedCell) -> float:
        """Return the value of a parsed cell in this column, or NaN if it is invalid here."""
        is_alternative = self.day_first is False if self.kind == "date" else self.decimal == ","
        number = parsed.alternative if is_alternative else parsed.primary
        match self.kind, parsed.kind, parsed.trait:
            case "number" | "boolean", "number", _ if (
                parsed.symbol == "%" and self.has_percent_scale is False
            ):
                return number / 100
            case "number" | "boolean", "number", "fraction" if self.has_percent_scale:
                return round(number * 100, 12)
            case ("number", "boolean", "" | "typed") | ("number", "time", "typed"):
                return number
        is_valid = parsed.kind == self.kind or (parsed.kind == "number" and self.kind != "date")
        return number if is_valid else nan

    def convert_cell(self, cell: object) -> float | None:
        """Return the number or level code of `cell`, or None if its format differs from training.

        None tells the caller to profile the whole column, which resolves or reports the change.
        """
        if self.is_text:
            return self.get_level_code(cell)
        if type(cell) is float and self.accepts_floats:
            return cell
        parsed = self.parse_cell(cell)
        number = self.get_number(parsed)
        if parsed.kind == "missing" or number in self.missing_numbers:
            return nan
        return number if self._has_format_of(parsed) and not isnan(number) else None

    def _has_format_of(self, parsed: ParsedCell) -> bool:
        """Return whether `parsed` needs no evidence from other cells, and causes no warning."""
        if self.kind != "date":
            has_known_decimal = bool(self.decimal) or parsed.primary == parsed.alternative
            return has_known_decimal and parsed.symbol in ("", self.symbol)
        # By convention, dots mean that the day comes first.
        has_known_order = self.day_first or (self.day_first is False and parsed.marks != ".")
        has_same_zone = self.has_time_zone in (None, parsed.trait == "zoned")
        return has_same_zone and (has_known_order or not parsed.marks)

    def get_level_code(self, cell: object) -> int:
        """Return the index of the level that `cell` matches, `MISSING_CODE` or `UNSEEN_CODE`."""
        cell = None if self.is_missing(cell) else cell
        for get_key, codes in zip(_LEVEL_KEYS, self._codes_by_key, strict=True):
            if (code := codes.get(get_key(cell))) is not None:
                is_other = (
                    self.has_exact_decimals
                    and get_key is parsing.canonicalize_value
                    and code >= 0
                    and _differ_in_scale(cell, self.levels[code])
                )
                return UNSEEN_CODE if is_other else code
        return MISSING_CODE if parsing.canonicalize_value(cell) is None else UNSEEN_CODE

    @cached_property
    def _codes_by_key(self) -> list[dict[Hashable, int]]:
        return [_index_levels(self.levels, get_key) for get_key in _LEVEL_KEYS]


def _index_levels(
    levels: tuple[str | None, ...], get_key: Callable[[object], Hashable]
) -> dict[Hashable, int]:
    """Map keys to level codes. A key that several levels share maps to `UNSEEN_CODE`."""
    codes: dict[Hashable, int] = {}
    for code, key in enumerate(map(get_key, levels)):
        codes[key] = UNSEEN_CODE if key in codes else code
    # A level of empty cells takes precedence over a level such as "NA".
    return codes | {None: levels.index(None)} if None in levels else codes


def _differ_in_scale(*cells: object) -> bool:
    """Return whether plain decimal strings have different numbers of decimals, as 3.1 and 3.10."""
    matches = (re.fullmatch(r"\s*\d+[.,](\d+)\s*", cell) for cell in cells if isinstance(cell, str))
    return len({len(match[1]) for match in matches if match}) > 1


def decode_column_attrs(attrs: Mapping[str, Any]) -> dict[str, Column]:
    """Decode the columns in a frame's `attrs`, applying the table-wide settings to each."""
    shared = {key: attrs[key] for key in ("missing", "decimal", "day_first") if key in attrs}
    return {
        str(name): Column.from_json(
            shared | attrs.get("details", {}).get(str(name), {}) | {"kind": kind}
        )
        for name, kind in zip(attrs.get("columns", ()), attrs.get("kinds", ()), strict=True)
    }
