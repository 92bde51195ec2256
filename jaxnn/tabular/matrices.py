"""Access to a dense or sparse matrix in blocks, which bounds the memory of temporary arrays."""

from collections.abc import Iterator

import numpy as np

from jaxnn.schema.table import Matrix

BLOCK_CELLS, BLOCK_COLUMNS = 2**19, 128


def to_dense(values: Matrix) -> np.ndarray:
    return np.asarray(values if isinstance(values, np.ndarray) else values.toarray(), float)


def get_block_size(values: Matrix, expanded_width: int = 1) -> int:
    """Return how many rows to process at a time, if each may grow to `expanded_width` cells."""
    stored_width = values.size // values.shape[0]  # The size of a sparse matrix omits its zeros.
    return max(1, BLOCK_CELLS // max(stored_width, expanded_width))


def split_rows(values: Matrix, expanded_width: int = 1) -> list[slice]:
    """Return slices of `get_block_size` rows that cover `values`."""
    size, row_count = get_block_size(values, expanded_width), values.shape[0]
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


def iterate_columns(values: Matrix, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each index in `columns` with its dense, contiguous cells."""
    for indices in np.split(columns, range(BLOCK_COLUMNS, len(columns), BLOCK_COLUMNS)):
        yield from zip(indices.tolist(), to_dense(values[:, indices]).T.copy(), strict=True)
