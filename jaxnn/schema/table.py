"""One interface to the containers that X can be: data frames, dicts, arrays and sparse matrices."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array, csr_matrix

from jaxnn.schema.cells import MAX_SMALL_ROW_COUNT, Array, Cells
from jaxnn.schema.column import Column, decode_column_attrs
from jaxnn.schema.names import format_list, match_names
from jaxnn.schema.parsing import format_cell

type Matrix = np.ndarray | csr_array

# The dtypes whose cells a polars or Arrow frame converts to Python objects without loss.
_EXACT_NARWHALS_TYPES = {
    nw.Boolean, nw.String, nw.Float32, nw.Float64, nw.Int8, nw.Int16, nw.Int32, nw.Int64,
    nw.UInt8, nw.UInt16, nw.UInt32, nw.UInt64,
}  # fmt: skip


@dataclass(frozen=True)
class Table:
    cells: Matrix | pd.DataFrame | pa.Table
    names: list[str] | None = None
    # For a frame from `read_table`, the columns that it inferred from the file, by index.
    file_columns: Mapping[int, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.cells.shape[0]

    @property
    def column_count(self) -> int:
        return self.cells.shape[1]

    def get_column(self, index: int) -> Array:
        match self.cells:
            case pa.Table():
                return self.cells.column(index)
            case pd.DataFrame():
                series = self.cells.iloc[:, index]
                return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
            case np.ndarray():
                cells = self.cells[:, index]
                return cells.astype(object) if cells.dtype.kind in "UST" else cells
        return self.cells[:, [index]].toarray().ravel()

    def get_numeric_matrix(self) -> Matrix | None:
        """Return the cells without a copy if they are numbers of one dtype, and otherwise None."""
        match self.cells:
            case np.ndarray() | csr_array() | csr_matrix() if self.cells.dtype.kind in "biuf":
                return self.cells
            case pd.DataFrame() if len(dtypes := set(self.cells.dtypes)) == 1:
                is_numeric = all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes)
                return self.cells.to_numpy() if is_numeric else None
        return None

    def select_rows(self, indices: np.ndarray) -> Table:
        is_frame = isinstance(self.cells, pd.DataFrame | pa.Table)
        return replace(self, cells=self.cells.take(indices) if is_frame else self.cells[indices])

    def select_columns(self, names: list[str] | None) -> Table:
        """Return the columns in `names`, in that order, or all if either side has no names.

        A small frame becomes an array of objects, which is faster to index and to parse.
        """
        is_frame = isinstance(self.cells, pd.DataFrame | pa.Table)
        cells = self._to_objects() if is_frame and len(self) <= MAX_SMALL_ROW_COUNT else self.cells
        if names is None or self.names is None or self.names == names:
            return Table(cells, self.names, self.file_columns)
        positions = {name: index for index, name in enumerate(match_names(self.names, names))}
        if absent := [name for name in names if name not in positions]:
            raise ValueError(
                f"The table lacks columns that the model was fitted on: {format_list(absent)}."
            )
        indices = [positions[name] for name in names]
        file_columns = {
            position: self.file_columns[index]
            for position, index in enumerate(indices)
            if index in self.file_columns
        }
        if isinstance(cells, pa.Table):
            return Table(cells.select(indices), names, file_columns)
        return Table(getattr(cells, "iloc", cells)[:, indices], names, file_columns)

    def _to_objects(self) -> np.ndarray:
        if isinstance(self.cells, pd.DataFrame) and all(
            map(_converts_exactly, self.cells.dtypes.tolist())
        ):
            return self.cells.to_numpy(object)
        return np.array(
            [Cells(self.get_column(i)).to_objects() for i in range(self.column_count)]
        ).T


def _converts_exactly(dtype: object) -> bool:
    """Return whether `DataFrame.to_numpy(object)` gives the same objects as `Cells` does."""
    if isinstance(dtype, pd.CategoricalDtype):  # integer categories beside NaN become floats
        return dtype.categories.dtype.kind not in "iu"
    return not isinstance(dtype, pd.ArrowDtype | pd.DatetimeTZDtype)


def to_named_table(X: object) -> Table | None:
    """Wrap a data frame, a dict of columns, a dict row or a list of them. Otherwise return None."""
    if isinstance(X, Mapping) and not hasattr(X, "toarray"):  # SciPy's dok_array is a dict
        is_columnar = X and all(map(pd.api.types.is_list_like, X.values()))
        X = pd.DataFrame({n: _preserve_objects(c) for n, c in X.items()}) if is_columnar else [X]
    match X:
        case list() | tuple() if X and all(isinstance(row, Mapping) for row in X):
            names = list(dict.fromkeys(name for row in X for name in row))
            cells = np.fromiter((row.get(name) for row in X for name in names), object)
            return _build_table(cells.reshape(len(X), len(names)), names)
        case pd.DataFrame(attrs={"format": _, "columns": _, "kinds": _}):  # from `read_table`
            by_name, names = decode_column_attrs(X.attrs), list(map(str, X.columns))
            file_columns = {i: by_name[name] for i, name in enumerate(names) if name in by_name}
            # The new frame has no attrs, which pandas would copy for each column that is accessed.
            return replace(_build_table(pd.DataFrame(X), names), file_columns=file_columns)
        case pd.DataFrame():
            return _build_table(X, X.columns.tolist())
    frame = None if isinstance(X, np.ndarray | list) else nw.from_native(X, pass_through=True)  # type: ignore[call-overload]
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame):
        return None
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    dtypes = {name: type(dtype) for name, dtype in frame.schema.items()}
    if 0 < len(frame) <= MAX_SMALL_ROW_COUNT and _EXACT_NARWHALS_TYPES.issuperset(dtypes.values()):
        return to_named_table(list(frame.iter_rows(named=True)))
    string_columns = (
        nw.new_series(
            name, list(map(format_cell, frame[name])), nw.String, backend=frame.implementation
        )
        for name, dtype in dtypes.items()
        if dtype in (nw.Int128, nw.UInt128, nw.Object)  # Arrow has no such types
    )
    return _build_table(frame.with_columns(*string_columns).to_arrow(), frame.columns)


def _preserve_objects(cells: object) -> object:
    """Keep a list's cells as objects, because pandas converts integers beside None to floats."""
    return np.fromiter(cells, object) if isinstance(cells, list | tuple) else cells


def _build_table(cells: np.ndarray | pd.DataFrame | pa.Table, labels: Sequence[Hashable]) -> Table:
    names = list(map(str, labels))
    if len(set(names)) < len(names):
        raise ValueError(f"Columns must have different names; got {mode(names)!r} more than once.")
    if 0 in cells.shape:
        raise ValueError(f"X must have at least one row and one column; got shape {cells.shape}.")
    return Table(cells, names)
