"""The result of a gradient check, as plain data that prints as a table."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from html import escape

import numpy as np

from jaxnn.check.arrays import NamedArrays, find_max_index

MAX_LISTED_PATHS = 8
ROOT_PATH_LABEL = "(whole)"  # `keystr` formats the root of a pytree as ""


def format_path_note(label: str, paths: Sequence[str]) -> list[str]:
    """Return a list with one note that lists `paths` after `label`, or no note if it is empty."""
    listed = ", ".join(path or ROOT_PATH_LABEL for path in paths[:MAX_LISTED_PATHS])
    omitted_count = len(paths) - MAX_LISTED_PATHS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return [f"{label}: {listed}{suffix}."] if paths else []


def format_exception(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


@dataclass(frozen=True)
class Failure:
    """An incorrect array, described by its element with the largest error.

    Attributes:
        path: The array's path in the pytree, as `jax.tree_util.keystr` formats it.
        index: The element's index, or None if the failure concerns the whole array.
        problem: A description of the error.
        claimed: The value under test at that element.
        differences: The finite-difference estimate at that element.
        autodiff: The value of `jax.grad` at that element, if it was computed.
        reference: The float64 value of the `reference` function, if one was passed.
        is_finite: False if the failure is a NaN or an infinity.
        order: The order of the derivative that failed.

    >>> from jaxnn.check.report import Failure
    >>> print(Failure("[0]", (2,), "wrong sign", claimed=-3.0, differences=3.0))
    wrong sign. At (2,) it is -3, expected 3
    """

    path: str
    index: tuple[int, ...] | None
    problem: str
    claimed: float | None = None
    differences: float | None = None
    autodiff: float | None = None
    reference: float | None = None
    is_finite: bool = True
    order: int = 1

    def __str__(self) -> str:
        if self.claimed is None:
            return self.problem + (f" at {self.index}" if self.index else "")
        expected = self.differences if self.autodiff in (None, self.claimed) else self.autodiff
        expected = self.reference if expected is None else expected
        subject = f"At {self.index} it" if self.index else "It"
        return f"{self.problem}. {subject} is {self.claimed:.6g}, expected {expected:.6g}"


type Failures = tuple[Failure, ...]


@dataclass(frozen=True)
class Coverage:
    """How one array was checked.

    Attributes:
        path: The array's path in the pytree.
        size: The number of elements.
        autodiff: Whether every element was compared with `jax.grad`.
        differences: The number of elements that were compared with finite differences.
        informative: Whether the gradient is large enough for a 1% error to be detected.
        reference: Whether every element was compared with the `reference` function.
    """

    path: str
    size: int
    autodiff: bool
    differences: int
    informative: bool
    reference: bool = False


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. It is truthy only if it is `ok`, and it prints as a table.

    Attributes:
        failures: A `Failure` for each incorrect array.
        coverage: For each array, the number of elements checked and the method.
        notes: What was held constant or not checked, and the resolution of the check.
        inconclusive: The reason why the check reached no verdict, or None.
        cause: A description of the root cause, or None if none was found.
        source: From `check_vjp`, the name of the custom derivative rule where the error starts.
        location: From `check_vjp`, the "file:line" of the cause.
        culprit: From `check_gradients`, the index of the layer where the error starts. An error
            in the loss is attributed to the last layer.
        place: The layer path of that layer: (2, 0) is the first sublayer of layer 2.
        piece: The incorrect component of that layer: "loss", "activation", "dW", "db", "dx",
            "dparams…" for parameters that are not a pair, "row_gradients", "backward" if it raises
            or returns the wrong structure, or "forward" if that returns NaN.

    >>> report = jaxnn.check_function(lambda w: w @ w, lambda w: w, np.arange(1.0, 4))
    >>> report.ok, report.failures[0].problem
    (False, 'a constant factor of 0.5')
    """

    failures: tuple[Failure, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    notes: tuple[str, ...] = ()
    inconclusive: str | None = None
    culprit: int | None = None
    piece: str | None = None
    cause: str | None = None
    place: tuple[int, ...] | None = None
    source: str | None = None
    location: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the check reached a verdict and found no failure."""
        return not self.failures and self.inconclusive is None

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        """Raise `AssertionError` with the report's text unless the check passed."""
        __tracebackhide__ = True  # pytest then shows the caller's frame
        if not self.ok:
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        rows = self._build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n".join([self._format_headline(), *lines, *self._format_footer()])

    def _repr_html_(self) -> str:
        rows = ""
        for row_index, row in enumerate(self._build_table()):
            tag = "td" if row_index else "th"
            cells = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
            rows += f"<tr>{''.join(cells)}</tr>"
        footer = "<br>".join(map(escape, self._format_footer()))
        table = f"<table>{rows}</table>" if rows else ""
        return f"<p><b>{escape(self._format_headline())}</b></p>{table}<p>{footer}</p>"

    def _format_headline(self) -> str:
        if self.failures:
            first = self.failures[0]
            return f"FAILED. {self.cause or f'{first.path or ROOT_PATH_LABEL}: {first}'}."
        if self.inconclusive:
            return f"INCONCLUSIVE. The check reached no verdict: {self.inconclusive}."
        return "OK. No error found."

    def _build_table(self) -> list[list[str]]:
        """Return a header row and one row per failure, omitting the columns that are empty."""
        rows = [
            ["array", "worst", "claimed", "jax.grad", "finite differences", "reference", "problem"]
        ]
        for failure in self.failures:
            values = failure.claimed, failure.autodiff, failure.differences, failure.reference
            cells = ["" if value is None else f"{value:.6g}" for value in values]
            rows.append(
                [failure.path or ROOT_PATH_LABEL, str(failure.index or ""), *cells, failure.problem]
            )
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return [list(row) for row in zip(*columns, strict=True)]

    def _format_footer(self) -> list[str]:
        total = sum(array.size for array in self.coverage)
        counts = {
            "jax.grad": sum(array.size for array in self.coverage if array.autodiff),
            "finite differences": sum(array.differences for array in self.coverage),
            "the reference": sum(array.size for array in self.coverage if array.reference),
        }
        methods = [f"{count:,} compared with {name}" for name, count in counts.items() if count]
        summary = f"Of {total:,} element{'s' * (total > 1)}, {' and '.join(methods)}."
        conclusive_paths = {failure.path for failure in self.failures}
        conclusive_paths |= {array.path for array in self.coverage if array.informative}
        unresolved = [array.path for array in self.coverage if array.path not in conclusive_paths]
        return [
            *([summary] if methods else []),
            *format_path_note("Gradients too close to zero to show an error", unresolved),
            *self.notes,
        ]


def describe_exception(subject: str, error: Exception) -> Failures:
    """Return one failure, which says that `subject` raises `error`."""
    return (Failure("", None, f"{subject} raises {format_exception(error)}"),)


def find_non_finite(arrays: NamedArrays, noun: str) -> Failures:
    """Return a failure at the first non-finite element of each array, which is called `noun`."""
    masks = {path: ~np.isfinite(array) for path, array in arrays.items()}
    indices = {path: find_max_index(mask) for path, mask in masks.items() if mask.any()}
    labels = {
        path: "NaN" if np.isnan(arrays[path][i]) else "infinite" for path, i in indices.items()
    }
    return tuple(
        Failure(path, index, f"the {noun} is {labels[path]}", is_finite=False)
        for path, index in indices.items()
    )


def build_report(
    failures: Sequence[Failure], coverage: Sequence[Coverage], notes: Sequence[str]
) -> Report:
    """Return a report, which is inconclusive if it has no failure and no informative array."""
    has_verdict = failures or any(array.informative for array in coverage)
    reason = "every gradient element is zero or below the rounding error. Try other values"
    return Report(tuple(failures), tuple(coverage), tuple(notes), None if has_verdict else reason)


def add_notes(report: Report, *notes: str) -> Report:
    """Return `report` with `notes` appended, without duplicates."""
    return replace(report, notes=tuple(dict.fromkeys([*report.notes, *notes])))


def add_context(report: Report, context: str) -> Report:
    """Return `report` with `context` prefixed to the description of each failure."""
    failures = [replace(failure, problem=context + failure.problem) for failure in report.failures]
    return replace(report, failures=tuple(failures))


def run_diagnosis(report: Report, diagnose: Callable[[Report], Report]) -> Report:
    """Return `diagnose(report)` if `report` has failures. If that raises, the verdict stands."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return diagnose(report) if report.failures else report
    except Exception as error:
        return add_notes(report, f"The search for the cause stopped with {type(error).__name__}.")
