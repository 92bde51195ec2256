"""Inferring the kind and format of a column from all of its cells, whatever their container."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isnan, nan
from typing import NamedTuple

from jaxnn.schema.cells import MAX_EXAMPLE_COUNT, Cells
from jaxnn.schema.column import Column
from jaxnn.schema.names import format_column_label, select_notes
from jaxnn.schema.parsing import ColumnKind, ParsedCell, fold_cell, strip_cell

INFERRED_KINDS: tuple[ColumnKind, ...] = ("number", "date", "time", "boolean")
# A column has a kind if the first fraction of its values do, or if the second fraction do and the
# others have fewer than MAX_EXAMPLE_COUNT distinct values.
DOMINANT_FRACTION, MAJORITY_FRACTION = 0.9, 0.5
MAX_LABEL_COUNT = 1000  # the distinct strings that are searched for variants in letter case
# For each kind, the `Column` field that selects between the two values of a `ParsedCell`, and the
# description of its settings for the primary and for the alternative value.
_FORMAT_FIELDS: dict[str, tuple[str, dict[str | bool, str]]] = {
    "number": ("decimal", {".": "a decimal point", ",": "a decimal comma"}),
    "date": ("day_first", {True: "the day first", False: "the month first"}),
}


class Example(NamedTuple):
    line: int
    cell: object

    def __str__(self) -> str:
        return repr(str(self.cell).strip()[:60])


class Inference(NamedTuple):
    """The inferred column. The caller decides how to handle invalid and ambiguous cells."""

    column: Column
    warnings: Sequence[str] = ()  # decisions that the user should check
    remarks: Sequence[str] = ()  # documented conversions, which need no check
    invalid_cells: Sequence[Example] = ()
    ambiguous_cells: Sequence[Example] = ()


def _get_format(cell: ParsedCell) -> ParsedCell:
    """Replace the values of `cell` by constants, so that cells of the same format are equal."""
    return cell._replace(
        primary=nan if isnan(cell.primary) else 0.0,
        alternative=nan if isnan(cell.alternative) else float(cell.is_ambiguous),
    )


class ColumnProfile:
    """Counts and examples of the cell formats in a column. Call `add` per block, then `infer`.

    Args:
        known: The fields that the user or the training data have already fixed.
        label: The column's name in messages.
        position_name: "line" for a file, or "row".
    """

    def __init__(self, known: Column, label: str, position_name: str) -> None:
        self.known, self.label, self.position_name = known, label, position_name
        self.counts: Counter[ParsedCell] = Counter()
        self.examples: dict[ParsedCell, dict[str, Example]] = defaultdict(dict)
        self.labels: dict[str | None, None] = {}  # an ordered set of the first distinct strings
        self.has_text = False  # whether a column that is not profiled has a value

    def add(self, cells: Cells, lines: Sequence[int]) -> None:
        if self.known.is_text or self.known.levels:
            self.has_text = (
                self.has_text
                or bool(strip_cell(cells[0]))
                or cells.to_text().null_count < len(cells)
            )
            return
        for parsed, row_index, row_count in cells.get_samples():
            cell_format = _get_format(parsed)
            self.counts[cell_format] += row_count
            if len(examples := self.examples[cell_format]) < MAX_EXAMPLE_COUNT:
                example = Example(lines[row_index], cells[row_index])
                examples.setdefault(str(example.cell), example)
        if not self.known.kind and self.count_cells("text") and len(self.labels) < MAX_LABEL_COUNT:
            _, values = cells.factorized
            self.labels |= dict.fromkeys(map(strip_cell, values[:MAX_LABEL_COUNT].tolist()))

    def count_cells(self, kind: str | None = None) -> int:
        """Count the cells of one kind, or else all that are neither missing nor placeholders."""
        return sum(
            count
            for f, count in self.counts.items()
            if kind in (None, f.kind) and f.trait != "placeholder"
        )

    def find_examples(self, predicate: Callable[[ParsedCell], object]) -> list[Example]:
        """Return the stored examples of each format that satisfies `predicate`, in row order."""
        return sorted(
            (e for f in filter(predicate, self.examples) for e in self.examples[f].values()),
            key=lambda example: example.line,
        )

    def get_format_evidence(self, kind: str) -> str | bool | None:
        """Return the decimal mark or `day_first` under which more cells are valid, if either."""
        _, (primary, alternative) = _FORMAT_FIELDS[kind]
        margin = sum(
            count * (isnan(f.alternative) - isnan(f.primary))
            for f, count in self.counts.items()
            if f.kind == kind
        )
        if not margin or (kind == "date" and self._may_be_year_first and not self._has_dots):
            return None
        return primary if margin > 0 else alternative

    @property
    def _may_be_year_first(self) -> bool:
        return {f.trait for f in self.counts if f.kind == "date" and f.marks} == {"year_first"}

    @property
    def _has_dots(self) -> bool:
        """Whether dates look like 01.02.2024, which by convention has the day first."""
        return {f.marks for f in self.counts if f.kind == "date" and f.marks} == {"."}

    def infer(
        self,
        options: Column,
        defaults: Sequence[Column],
        kinds: Sequence[ColumnKind] = INFERRED_KINDS,
    ) -> Inference:
        """Infer the column, as one of `kinds` or as text.

        The decimal mark or date order comes from `options`, or else from the cells, or else from
        the first of `defaults` that has it.
        """
        known = self.known
        kind = known.kind or (max(kinds, key=self.count_cells) if self.counts else "number")
        if not self.counts:
            return Inference(known if known.kind else replace(known, kind=kind, date_format=None))
        column, warnings, ambiguous_cells = self._infer_format(kind, options, defaults)
        invalid_cells = self._find_invalid_cells(column)
        symbols = list(dict.fromkeys(f.symbol for f in self.counts if f.symbol))
        if not known.kind and (text_inference := self._infer_text(kind, invalid_cells, symbols)):
            return text_inference

        # A workbook's percentages are fractions, and have no symbol in the cell.
        all_symbols = symbols or (["%"] if self._locate_example("fraction") else [])
        is_new_percentage = known.has_percent_scale is None and "%" in all_symbols
        zones = {f.trait == "zoned" for f in self.counts if f.kind == "date"}
        column = replace(
            column,
            symbol=all_symbols[0] if all_symbols else known.symbol if known.kind else None,
            has_percent_scale=bool(symbols) if is_new_percentage else known.has_percent_scale,
            has_time_zone=True if zones == {True} else known.has_time_zone,
            date_format=known.date_format if kind in ("date", "time") else None,
        )
        warnings += describe_format_changes(self.label, known, all_symbols, zones)
        if known.kind and not known.is_declared:  # the conversions were reported the first time
            return Inference(column, warnings, (), invalid_cells, ambiguous_cells)
        placeholder, long, serial = map(self._locate_example, ("placeholder", "long", "serial"))
        warnings += select_notes({
            f"reads {placeholder} as missing": placeholder,
            f"is rounded to floats, such as {long}": long,
            f"reads numbers as Excel serial dates, such as {serial}": serial,
        }, self.label)  # fmt: skip
        remarks = select_notes({
            f"is read without its {' and '.join(symbols)}": symbols,
            "has time zones and is read as UTC": True in zones,
            "holds times and is read as seconds": kind == "time",
        }, self.label)  # fmt: skip
        return Inference(column, warnings, remarks, invalid_cells, ambiguous_cells)

    def _infer_format(
        self, kind: ColumnKind, options: Column, defaults: Sequence[Column]
    ) -> tuple[Column, list[str], list[Example]]:
        """Choose the decimal mark or date order. Return the column, warnings and open cells."""
        column, format_kind = replace(self.known, kind=kind), "date" if kind == "date" else "number"
        field, descriptions = _FORMAT_FIELDS[format_kind]
        is_year_ambiguous = kind == "date" and self._may_be_year_first
        ambiguous_cells = self.find_examples(
            lambda f: f.kind == format_kind and (f.is_ambiguous or (is_year_ambiguous and f.marks))
        )
        evidence, option = self.get_format_evidence(format_kind), getattr(options, field)
        if kind == "boolean" or (evidence is None and not ambiguous_cells):
            return column, [], []
        convention = True if kind == "date" and self._has_dots else None
        candidates = [option, evidence, *(getattr(c, field) for c in defaults), convention]
        if (setting := next((c for c in candidates if c is not None), None)) is None:
            return column, [], ambiguous_cells
        # A warning is due if the cell would be read differently on its own, or if only the
        # convention for dots rules out a year in first position.
        expected = convention or getattr(self.known, field)
        is_uncertain = (
            expected not in (None, setting) if self.known.kind else is_year_ambiguous and convention
        )
        warnings = [
            f"{self.label} reads {cell} with {descriptions[setting]}, though another format fits"
            for cell in ambiguous_cells[:1]
            if is_uncertain and option is None
        ]
        return replace(column, **{field: setting}), warnings, []  # type: ignore[arg-type]

    def _find_invalid_cells(self, column: Column) -> list[Example]:
        """Return examples of another kind, another format, or a unit other than the first."""
        unit = next((f.symbol for f in self.counts if f.trait == "unit" and f.symbol), "")
        return self.find_examples(
            lambda f: (
                f.trait != "placeholder"
                and (
                    isnan(column.get_number(f))
                    or (f.kind != column.kind and not self.known.kind)
                    or (f.trait == "unit" and f.symbol != unit)
                )
            )
        )

    def _infer_text(
        self, kind: ColumnKind, invalid_cells: list[Example], symbols: list[str]
    ) -> Inference | None:
        """Return a text column with the reason, or None if the column is of `kind`."""
        column = replace(self.known, kind="text", date_format=None)
        if kind == "boolean":  # boolean words stay text until a model is fitted
            is_typed = all(f.kind == kind and f.trait == "typed" for f in self.counts)
            return None if is_typed else Inference(column)
        formats = [f for f in self.counts if f.kind == kind]
        # Values such as 5m and 1980s are times only beside unmistakable ones.
        has_only_units = kind == "time" and all(f.trait == "unit" for f in formats)
        match_count, count = 0 if has_only_units else self.count_cells(kind), self.count_cells()
        has_few_invalid = len(invalid_cells) < MAX_EXAMPLE_COUNT
        min_count = count * (MAJORITY_FRACTION if has_few_invalid else DOMINANT_FRACTION)
        # Scores, ratios and seasons resemble times and months, so these allow no invalid cells.
        is_strict = kind == "time" or self._locate_example("month")
        has_fractions = any(f.marks for f in formats)
        padded, long, unit, two_part = map(
            self._locate_example, ("zero_padded", "long", "unit", "two_part")
        )
        for applies, reason, needs_warning in [
            (kind == "number" and padded,
             f"{padded} starts with a zero", has_fractions),
            (kind == "number" and long and not has_fractions,
             f"{long} has too many digits for a float", False),
            (len(symbols) > 1 and match_count >= min_count,
             f"it mixes {' and '.join(symbols)}", True),
            (kind == "time" and two_part and self._locate_example("three_part"),
             f"{two_part} may start with hours or with minutes", True),
            (not match_count,
             unit and f"{unit} is a number with a unit", False),
            (match_count < min_count or (is_strict and invalid_cells),
             f"{match_count:,} of its {count:,} values are {kind}s",
             match_count >= MAJORITY_FRACTION * count),
        ]:  # fmt: skip
            if applies:
                notes = select_notes({f"is read as text: {reason}": reason}, self.label)
                warnings, remarks = (notes, []) if needs_warning else ([], notes)
                return Inference(column, self._describe_case() + warnings, remarks)
        return None

    def _describe_case(self) -> list[str]:
        """Return a note if two values differ only in letter case or inner whitespace."""
        first_labels = {fold_cell(label): label for label in reversed(self.labels)}
        return [
            f"{self.label} has both {first!r} and {label!r}, which stay different values"
            for label in self.labels
            if (first := first_labels[fold_cell(label)]) != label
        ][:1]

    def _locate_example(self, trait: str) -> str:
        """Format the first cell that has `trait` and its position, or return ""."""
        examples = self.find_examples(lambda f: f.trait == trait)
        return f"{examples[0]} on {self.position_name} {examples[0].line}" if examples else ""


def describe_format_changes(
    label: str, trained: Column, symbols: Sequence[str], zones: set[bool]
) -> list[str]:
    """Return notes on the symbols and time zones that `trained` did not have.

    `zones` has True if some dates have a time zone, and False if some have none.
    """
    new_symbols = " and ".join(symbol for symbol in symbols if symbol and symbol != trained.symbol)
    scale, had_zone = trained.has_percent_scale, trained.has_time_zone
    return select_notes({
        f"has {new_symbols} where it had {trained.symbol}": new_symbols and trained.symbol,
        f"has % where it had plain numbers, and 12% is read as {12 if scale else 0.12}":
            "%" in new_symbols and not trained.symbol and scale is not None,
        "has no time zone where it had one, and is read as UTC": had_zone and False in zones,
        "has a time zone where it had none, and is read as UTC":
            had_zone is False and True in zones,
    }, label)  # fmt: skip


def infer_shared_format(profiles: Sequence[ColumnProfile]) -> Column:
    """Return the decimal mark and date order on which all columns with new evidence agree."""
    fields = {}
    for kind, (field, _) in _FORMAT_FIELDS.items():
        uniform = (p for p in profiles if p.count_cells(kind) == p.count_cells())
        pairs = ((p.get_format_evidence(kind), getattr(p.known, field)) for p in uniform)
        settings = {evidence for evidence, known in pairs if evidence not in (None, known)}
        fields[field] = settings.pop() if len(settings) == 1 else None
    return Column.from_json(fields)


def infer_frame_columns(
    cells: Mapping[int, Cells], names: Sequence[str] | None
) -> dict[int, Inference]:
    """Infer the columns of a table in memory, by index. Such a table has no options."""
    profiles = {
        index: ColumnProfile(column_cells.column, format_column_label(names, index), "row")
        for index, column_cells in cells.items()
    }
    for index, profile in profiles.items():
        profile.add(cells[index], range(len(cells[index])))
    shared = infer_shared_format(list(profiles.values()))
    return {
        index: profile.infer(Column(), [shared, profile.known, Column(decimal=".")])
        for index, profile in profiles.items()
    }
