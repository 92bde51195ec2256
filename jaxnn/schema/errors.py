"""The warnings and errors that reading a table can raise."""

import re
from collections.abc import Callable


class _NotesWarning(UserWarning):
    """A warning whose `args` are notes, which it formats as one sentence on each line."""

    def __str__(self) -> str:
        return "\n".join(f"{note[0].upper()}{note[1:]}." for note in self.args)


class ColumnWarning(_NotesWarning):
    """A column is unused, may have been misread, or differs from the training data.

    Attributes:
        args: One note for each column.

    >>> print(jaxnn.ColumnWarning("column 'id' is not used"))
    Column 'id' is not used.
    """


class TableWarning(_NotesWarning):
    """`read_table` skipped a line, or made a decision about a file that should be checked.

    Attributes:
        args: One note for each decision. The frame's `attrs["notes"]` has them too.

    >>> print(jaxnn.TableWarning("line 1 is skipped as a title: 'Sales'"))
    Line 1 is skipped as a title: 'Sales'.
    """


class OptionError(ValueError):
    """An error that an option of `read_table` resolves.

    `args` are the problem and the remedy. The remedy has a replacement field for each option, as in
    "Set {delimiter} or {skip}.", so that each interface can use its own option syntax.
    """

    def format_message(self, format_option: Callable[[str], str]) -> str:
        """Return the message, with `format_option(name)` in place of each option."""
        problem, remedy = self.args
        return f"{problem}.\n" + re.sub(r"\{(\w+)\}", lambda field: format_option(field[1]), remedy)

    def __str__(self) -> str:
        return self.format_message("the option {}".format)


class InfiniteValueError(ValueError):
    """A cell is infinite. Both indices count from 0."""

    row_index: int
    column_index: int
