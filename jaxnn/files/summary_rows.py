"""Finding a row of totals at the end of a table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from jaxnn.schema.cells import Array, Cells
from jaxnn.schema.parsing import is_number

MAX_FOOTER_ROW_COUNT = 4  # a row of totals, and the means or footnotes below it
# The number of nonzero terms from which a matching sum is not attributed to chance.
MIN_LABELLED_TERM_COUNT, MIN_UNLABELLED_TERM_COUNT = 2, 5
SUM_RTOL = 1e-9
_SUMMARY_LABEL = re.compile(
    r"(?i)\s*((grand )?tota+l(s|es?)?|sum(me|a|ma)?|somme|gesamt|razem|celkem"
    r"|итого|всего|合计|合計|总计|all|mean|average|mittelwert|moyenne)\W*"
)


def find_labelled_footer(arrays: Sequence[Array]) -> int:
    """Return the index of a row with a label such as "Total" and no data row below it, or -1."""
    footer_index = -1
    for index in reversed(range(len(arrays[0]))[-MAX_FOOTER_ROW_COUNT:]):
        if any(_SUMMARY_LABEL.fullmatch(str(array[index])) for array in arrays[:2]):
            footer_index = index
        elif any(is_number(str(array[index])) for array in arrays):
            break
    return footer_index


def has_column_sum(
    footer: Sequence[Cells],
    decimal_marks: Sequence[str],
    blocks: Iterable[Sequence[Cells]],
    is_labelled: bool,
) -> bool:
    """Return whether a number in the first row of `footer` is the sum of its column in `blocks`.

    `decimal_marks` has the marks to try for each column. There must be at least one block.
    """
    candidates = [
        (index, replace(cells.column, kind="number", decimal=mark))
        for index, cells in enumerate(footer)
        if is_number(cells[0])
        for mark in decimal_marks[index]
    ]
    expected = np.array([footer[index].to_numbers(column)[0] for index, column in candidates])
    resolutions = np.array([_get_resolution(footer[i][0], c.decimal) for i, c in candidates])
    # For each candidate: the sum of its terms, the sum of their magnitudes, and the nonzero terms.
    sums, is_open = np.zeros((3, len(candidates))), np.isfinite(expected)
    for block in blocks:
        for position in np.flatnonzero(is_open):
            index, column = candidates[position]
            terms = np.nan_to_num(block[index].to_numbers(column), posinf=0, neginf=0)
            sums[:, position] += terms.sum(), abs(terms).sum(), np.count_nonzero(terms)
        # A spreadsheet sums its numbers before it rounds them for display.
        tolerances = resolutions * (0.5 + np.sqrt(sums[2])) + SUM_RTOL * abs(expected)
        # Without a label, this ends the search at the first block for nearly every file.
        is_open &= is_labelled | (sums[1] <= abs(expected) + tolerances)
        if not is_open.any():
            return False
    min_count = MIN_LABELLED_TERM_COUNT if is_labelled else MIN_UNLABELLED_TERM_COUNT
    return any(is_open & (sums[2] >= min_count) & (abs(sums[0] - expected) <= tolerances))


def _get_resolution(cell: object, mark: str | None) -> float:
    """Return the value of the last decimal that a string displays, or 0 if it has none."""
    fraction = re.search(rf"[{mark}](\d+)", cell) if isinstance(cell, str) else None
    return 10.0 ** -len(fraction[1]) if fraction else 0
