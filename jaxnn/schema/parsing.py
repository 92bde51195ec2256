"""Parsing one cell as a number, date, time, boolean, missing value or text."""

import datetime as dt
import re
from collections.abc import Hashable
from contextlib import suppress
from decimal import Decimal
from math import isnan, nan
from numbers import Integral, Real
from typing import Literal, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

# Not a `type` alias, because `typing.get_args` lists its members.
ColumnKind = Literal["number", "boolean", "date", "time", "text", "raw"]
type Trait = Literal[
    "",
    "typed",  # a Python, NumPy or Arrow value, as opposed to a string
    "fraction",  # a `Percent`
    "zero_padded",  # 007 or 038.9
    "long",  # an integer that float64 may round
    "zoned",  # a date with a time zone
    "month",  # a date without a day
    "year_first",  # a date that is also valid as yy/mm/dd
    "serial",  # an Excel serial date
    "two_part",  # 58:10, which may also be minutes and seconds
    "three_part",  # 1:02:10
    "unit",  # 12 kg or 5m
    "word",  # a boolean other than "true" and "false"
    "placeholder",  # punctuation only, such as ***
]

# Thai, Japanese and Chinese are written without spaces between words.
UNSPACED_SCRIPT_RANGES = "\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff"
WHITESPACE = " \t\r\n\0\xa0"
MAX_EXACT_INTEGER = 2**53  # float64 cannot distinguish this from the next integer
SECONDS_PER_DAY = 86400

MISSING_LITERALS = (
    "", "?", "NA", "N/A", "n/a", "NaN", "nan", "<NA>",
    "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!",
)  # fmt: skip
# These are also missing in every column that is not text.
NON_TEXT_MISSING_LITERALS = (
    *MISSING_LITERALS, "NULL", "null", "NAN", "NaT", "na", "n.a.", "-", "--", "–", "—", ".",
)  # fmt: skip

# The literals for true and false in each language. A boolean column uses one language.
BOOLEAN_LITERALS = [
    ("true yes on t y", "false no off f n"),
    ("wahr ja", "falsch nein"),
    ("vrai oui", "faux non"),
    ("verdadero verdadeiro vero sí sim sì", "falso no não"),
    ("waar ja", "onwaar nee"),
    ("истина да", "ложь нет"),
]
BOOLEAN_VALUES = {
    literal: value
    for language in BOOLEAN_LITERALS
    for value, literals in zip((1.0, 0.0), language, strict=True)
    for literal in literals.split()
}

# Patterns match case-folded text. Arrow runs them too, so they use only the syntax of RE2.
GROUP_SEPARATORS = {".": ", '’\xa0\u202f", ",": ". '’\xa0\u202f"}  # by decimal mark
DIGIT_PATTERNS = {
    mark: rf"(?:(?:\d+|[1-9]\d{{0,2}}(?:[{GROUP_SEPARATORS[mark]}]\d{{3}})+)(?:{fraction})?"
    rf"|[{mark}]\d+)(?:e[+-]?\d+)?"
    for mark, fraction in {".": r"\.\d*", ",": r",\d+"}.items()
}
_CURRENCY_CODE = "(?:usd|eur|gbp|chf|jpy|cad|aud|kr|zł|kč)"
_SPACE = "[ \xa0\u202f]"
_SYMBOL = rf"r\$|[$€£¥₹₽₩%]|{_CURRENCY_CODE}{_SPACE}|{_SPACE}{_CURRENCY_CODE}"
_AFFIX = rf"(?:{_SYMBOL}|{_SPACE}|[-+−()]){{0,6}}"
_NUMBER = rf"({_AFFIX})({DIGIT_PATTERNS['.']}|{DIGIT_PATTERNS[',']}|inf|infinity)({_AFFIX})"
_SIGNS = {"0": 1, "+0": 1, "-0": -1, "−0": -1, "(0)": -1, "0-": -1}  # 0 stands for the digits

_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september",
    "october", "november", "december",
)  # fmt: skip
_MONTH_NUMBERS = {name[:size]: i for i, name in enumerate(_MONTH_NAMES, 1) for size in (3, 4, 9)}
_MONTH_AND_QUARTER_NUMBERS = _MONTH_NUMBERS | {"q1": 1, "q2": 4, "q3": 7, "q4": 10}
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>\d\d?)"
_YEAR, _FULL_YEAR = r"(?P<year>\d{4}|\d\d)", r"(?P<year>(?:19|20)\d\d)"
_CLOCK = rf"(?P<h>\d+):(?P<m>[0-5]\d)(?::(?P<s>[0-5]\d(?:\.\d+)?))?{_SPACE}?(?P<am_pm>[ap]m)?"
_ZONE = r"(?P<zone>z|utc|(?P<zone_sign>[+-])(?P<zone_h>\d\d)(?::?(?P<zone_m>\d\d))?)"
_TIME_SUFFIX = rf"(?:(?:t|,? +){_CLOCK} ?{_ZONE}?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATE_PATTERNS = (
    rf"(?P<year>\d{{4}})[-/.年]{_MONTH}[-/.月]{_DAY}日?{_TIME_SUFFIX}",
    rf"{_DAY}(?P<separator>[-/.]){_MONTH}[-/.]{_YEAR}{_TIME_SUFFIX}",
    rf"{_WEEKDAY}{_DAY}\.?[- /]{_MONTH_NAME},?[- /]{_YEAR}{_TIME_SUFFIX}",
    rf"{_WEEKDAY}{_MONTH_NAME}[- /]{_DAY},?[- /]{_YEAR}{_TIME_SUFFIX}",
    rf"{_FULL_YEAR}[-/m年]{_MONTH}月?",
    rf"{_MONTH}[-/]{_FULL_YEAR}",
    rf"{_MONTH_NAME},?[- /]{_FULL_YEAR}",
    rf"{_MONTH_NAME}(?:-| ?')(?P<year>\d\d)",  # two digits after a space would be a day
    rf"{_FULL_YEAR}[- ]{_MONTH_NAME}",
    rf"{_FULL_YEAR}[- ]?(?P<month>q[1-4])",
    rf"(?P<month>q[1-4])[- /]{_FULL_YEAR}",
)
_TIME = rf"(?:(?P<days>-?\d+) days?,? \+?)?(?P<minus>-)?{_CLOCK}"
_UNIT_SECONDS = {
    "ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60,
    "h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "week": 604800,
}  # fmt: skip
_DURATION_TERM = rf"(\d+(?:\.\d+)?) ?({'|'.join(sorted(_UNIT_SECONDS, key=len, reverse=True))})s?"
_DURATION = rf"-?(?:pt|p\d+dt?)?(?:{_DURATION_TERM},? ?)+|-?p\d+d"  # 1h 30m, or ISO 8601
_TO_FLOAT_SYNTAX = {mark: str.maketrans(mark, ".", GROUP_SEPARATORS[mark]) for mark in ".,"}
_EPOCH = dt.datetime(1970, 1, 1)


class Percent(float):
    """A workbook number that is displayed as a percentage: 0.12 for 12%."""


class ParsedCell(NamedTuple):
    """The value of a cell. Dates are seconds since 1970 in UTC, and times are seconds.

    `primary` assumes a decimal point or day-first dates, and `alternative` a decimal comma or
    month-first dates. Each is NaN if the cell is invalid under that assumption.
    """

    kind: ColumnKind | Literal["missing"]
    primary: float = nan
    alternative: float = nan
    trait: Trait = ""
    symbol: str = ""  # a currency, a unit or the percent sign
    # For a number, the decimal marks under which it has a fraction. For a numeric date, its
    # separator.
    marks: str = ""

    @property
    def value(self) -> float:
        """`primary` if that is valid, and otherwise `alternative`."""
        return self.alternative if isnan(self.primary) else self.primary

    @property
    def is_ambiguous(self) -> bool:
        """Whether both values are valid, and differ."""
        return abs(self.primary - self.alternative) > 0


def _create_cell(kind: ColumnKind, value: float, trait: Trait = "", marks: str = "") -> ParsedCell:
    """Create a cell that has the same value in every format."""
    return ParsedCell(kind, value, value, trait, "", marks)


MISSING_CELL, TEXT_CELL = ParsedCell("missing"), ParsedCell("text")
_CELLS_BY_LITERAL = {literal.casefold(): MISSING_CELL for literal in NON_TEXT_MISSING_LITERALS} | {
    literal: _create_cell("boolean", value, "" if literal in ("true", "false") else "word")
    for literal, value in BOOLEAN_VALUES.items()
}
_CELLS_BY_PATTERN = {
    r"[$€£¥] *-|- *[$€£¥]": _create_cell("number", 0.0),  # zero in accounting format
    r"-?\d[\d.,]* [a-z°µ/]+": ParsedCell("text", trait="unit"),
    r"[-*?_./–—]+": ParsedCell("text", trait="placeholder"),
    r"#(?:\S+[!?]|n/?[dv]|#+)": MISSING_CELL,  # a spreadsheet error in any language
}
_PATTERNS = (_NUMBER, *_DATE_PATTERNS, _TIME, _DURATION, *_CELLS_BY_PATTERN)
_MATCHERS = {
    pattern: re.compile(pattern, re.ASCII).fullmatch
    for pattern in (*_PATTERNS, *DIGIT_PATTERNS.values())
}
# A cell that does not match this pattern is plain text.
NON_TEXT_PATTERN = re.sub(
    r"\?P<\w+>", "", "|".join([*_PATTERNS, *map(re.escape, _CELLS_BY_LITERAL)])
)


def parse_cell(cell: object) -> ParsedCell:
    """Parse a string by its spelling, and any other value by its type."""
    if not isinstance(cell, str):
        return MISSING_CELL if pd.isna(cell) is True else _parse_typed_cell(cell)
    text = cell.strip(WHITESPACE).casefold()
    return (
        _CELLS_BY_LITERAL.get(text)
        or _parse_number(text)
        or _parse_date(text)
        or _parse_time(text)
        or next((c for p, c in _CELLS_BY_PATTERN.items() if _MATCHERS[p](text)), TEXT_CELL)
    )


def _parse_typed_cell(cell: object) -> ParsedCell:
    match cell:
        case bool() | np.bool_():
            return _create_cell("boolean", float(cell), "typed")
        case dt.time():
            return _parse_typed_cell(dt.datetime.combine(_EPOCH, cell, None) - _EPOCH)
        case dt.timedelta() | np.timedelta64():
            return _create_cell("time", pd.Timedelta(cell) / pd.Timedelta(1, "s"), "typed")
        case Integral():
            return _create_cell(
                "number", float(cell), "long" if abs(int(cell)) >= MAX_EXACT_INTEGER else "typed"
            )
        case Real() | Decimal():
            return _create_cell(
                "number", float(cell), "fraction" if isinstance(cell, Percent) else "typed", ".,"
            )
        case dt.datetime() if cell.tzinfo:
            return _create_cell("date", cell.timestamp(), "zoned")
        case (dt.date() | np.datetime64() as instant) | pd.Period(start_time=instant):
            return _create_cell("date", pd.Timestamp(instant).timestamp())
        case bytes():
            return parse_cell(format_cell(cell))
    return TEXT_CELL


def _parse_number(text: str) -> ParsedCell | None:
    if not (match := _MATCHERS[_NUMBER](text)):
        return None
    prefix, digits, suffix = match.groups()
    sign_format, symbol = f"{prefix}0{suffix}", ""
    if sign_format not in _SIGNS:
        symbol = "".join(re.findall(_SYMBOL, sign_format)).strip().upper()
        sign_format = re.sub(rf"{_SYMBOL}|\s", "", sign_format)
    is_grade = sign_format == "0-" and digits.isdigit()  # such as 1-
    if is_grade or not (sign := _SIGNS.get(sign_format)):
        return None
    primary, alternative = (
        sign * float(digits.translate(_TO_FLOAT_SYNTAX[mark]))
        if digits.isalnum() or _MATCHERS[DIGIT_PATTERNS[mark]](digits)
        else nan
        for mark in ".,"
    )
    is_padded = text == digits and "00" <= text[:2] <= "09"
    marks = ".," if "e" in digits or "inf" in digits else "".join(m for m in ".," if m in digits)
    # Two marks are a fraction or an exponent. One may group the digits of an integer.
    is_long = len(marks) < 2 and any(abs(n) >= MAX_EXACT_INTEGER for n in (primary, alternative))
    trait: Trait = "zero_padded" if is_padded else "long" if is_long else ""
    return ParsedCell("number", primary, alternative, trait, symbol, marks)


def _parse_date(text: str) -> ParsedCell | None:
    match = next(filter(None, (_MATCHERS[pattern](text) for pattern in _DATE_PATTERNS)), None)
    if not match:
        return None
    fields = match.groupdict()
    year, day = int(fields["year"]), int(fields.get("day", 1))
    if len(fields["year"]) == 2:
        year += 1900 if year >= 69 else 2000
    month = _MONTH_AND_QUARTER_NUMBERS.get(fields["month"]) or int(fields["month"])
    seconds = _get_utc_time_of_day(match) if fields.get("h") else 0
    trait: Trait = "zoned" if fields.get("zone") else "" if "day" in fields else "month"
    primary = alternative = _get_midnight(year, month, day) + seconds
    if separator := fields.get("separator", ""):
        alternative = _get_midnight(year, day, month) + seconds
        has_two_digit_ends = len(fields["day"]) == len(fields["year"]) == 2
        if has_two_digit_ends and not isnan(_get_midnight(2000 + day, month, year % 100)):
            trait = "year_first"
    parsed = ParsedCell("date", primary, alternative, trait, marks=separator)
    return None if isnan(parsed.value) else parsed


def _get_midnight(year: int, month: int, day: int) -> float:
    """Return the start of a day in seconds since 1970, or NaN if there is no such day."""
    try:
        return (dt.datetime(year, month, day) - _EPOCH).total_seconds()
    except ValueError:
        return nan


def _get_clock_seconds(match: re.Match[str]) -> float:
    hours = int(match["h"])
    if match["am_pm"] and hours <= 12:
        hours = hours % 12 + (12 if match["am_pm"] == "pm" else 0)
    return 3600 * hours + 60 * int(match["m"]) + float(match["s"] or 0)


def _get_utc_time_of_day(match: re.Match[str]) -> float:
    offset = 3600 * int(match["zone_h"] or 0) + 60 * int(match["zone_m"] or 0)
    seconds = _get_clock_seconds(match) + (offset if match["zone_sign"] == "-" else -offset)
    return seconds if int(match["h"]) < 24 else nan


def _parse_time(text: str) -> ParsedCell | None:
    if match := _MATCHERS[_TIME](text):
        sign = -1 if match["minus"] else 1
        seconds = SECONDS_PER_DAY * int(match["days"] or 0) + sign * _get_clock_seconds(match)
        trait: Trait = "" if match["am_pm"] else "three_part" if match["s"] else "two_part"
        return _create_cell("time", seconds, trait)
    if not _MATCHERS[_DURATION](text):
        return None
    terms = re.findall(_DURATION_TERM, text)
    seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in terms)
    # A single term with a one-letter unit may be something else, as in 5m, 3d and 1980s.
    is_uncertain = len(terms) == 1 and len(terms[0][1]) == 1 and "p" not in text
    return _create_cell(
        "time", -seconds if text[0] == "-" else seconds, "unit" if is_uncertain else ""
    )


def parse_quantity(cell: object) -> ParsedCell | None:
    """Parse a number followed by a unit, such as "937 cc" or "12.5m²"."""
    match = re.fullmatch(r"(.*?\d)\s*((?:[^\W\d_]|°)[^\s\d]*\d?)", strip_cell(cell) or "")
    if not match or not (number := _parse_number(match[1])):
        return None
    return number._replace(trait="unit", symbol=number.symbol + match[2])


def parse_serial_date(number: ParsedCell) -> ParsedCell | None:
    """Convert an Excel serial date, which counts days from 1899-12-30, to the nearest second."""
    # Excel's calendar is wrong before March 1900, and ends with the year 9999.
    if number.symbol or not 61 <= number.value < 2_958_466:
        return None
    seconds = _get_midnight(1899, 12, 30) + round(number.value * SECONDS_PER_DAY)
    return _create_cell("date", seconds, "serial")


def parse_with_format(cell: object, date_format: str) -> ParsedCell | None:
    """Parse `cell` with a `strptime` format, which need not cover a trailing time of day.

    A format with no year gives a time in seconds.
    """
    text = strip_cell(cell) or ""
    for formatted, _, suffix in (text, "", ""), text.partition(" "):
        with suppress(ValueError, re.PatternError):  # the latter is for a repeated directive
            value = dt.datetime.strptime(formatted, date_format)
            if not re.search("%[yYGcxF]", date_format):
                return None if suffix else parse_cell(value.time())
            # strptime accepts unpadded fields, so it would take most integers for dates.
            if not formatted.isdigit() or value.strftime(date_format) == formatted:
                return parse_cell(f"{value.date()} {suffix}" if suffix else value)
    return None


def is_number(cell: object) -> bool:
    return parse_cell(cell).kind == "number"


def is_number_or_date(cell: object) -> bool:
    return parse_cell(cell).kind in ("number", "date")


def format_cell(cell: object) -> str | None:
    """Format a cell as a level name. 1, 1.0 and "1" give "1", and an empty cell gives None."""
    match cell:
        case str():
            return str(cell) or None
        case bytes():
            return cell.decode(errors="backslashreplace") or None
        case float() | np.floating() if float(cell).is_integer():
            return str(int(cell))
        case np.ndarray():
            return str(cell.tolist())
    return None if pd.isna(cell) is True else str(cell)


def strip_cell(cell: object) -> str | None:
    """Return `format_cell(cell)` in Unicode form NFC, without surrounding whitespace."""
    return normalize("NFC", (format_cell(cell) or "").strip(WHITESPACE)) or None


def fold_cell(cell: object) -> str | None:
    """Return `strip_cell(cell)` case-folded, in Unicode form NFKC and with single spaces."""
    return " ".join(normalize("NFKC", strip_cell(cell) or "").casefold().split()) or None


def canonicalize_value(cell: object) -> Hashable:
    """Return a key that is equal for spellings of one value: 007 and 7.0, or Jan and January."""
    parsed, text = parse_cell(cell), fold_cell(cell) or ""
    match parsed:
        case ParsedCell("missing"):
            return None if (strip_cell(cell) or "") in MISSING_LITERALS else text
        case ParsedCell("text") if text.startswith(("[", "b'")):
            # Stored levels may be a NumPy array's repr, which has no commas, or that of bytes.
            return " ".join(re.findall(r"[^][\s,']+", text.removeprefix("b")))
        case ParsedCell("text") | ParsedCell(trait="unit"):
            return _MONTH_NAMES[_MONTH_NUMBERS[text] - 1] if text in _MONTH_NUMBERS else text
        case ParsedCell(trait="word") if len(text) == 1:  # Y and T may be different codes
            return text
        case ParsedCell("date"):
            return "date", parsed.value
        case ParsedCell(symbol="%"):
            return round(parsed.value / 100, 12)
    return int(text) if text.isdecimal() else parsed.value  # an int is exact at any length
