"""Detection of duplicate rows, and of the identifier columns that can hide them."""

import re

import numpy as np
import pandas as pd
from scipy import sparse, special, stats

from jaxnn.schema.schema import ParsedRows, Schema
from jaxnn.schema.table import Matrix
from jaxnn.tabular.matrices import iterate_columns, split_rows

MIN_DISTINCT_ROWS = 40  # With fewer distinct rows, each one is a category rather than a duplicate.
FALSE_DISCOVERY_RATE = 0.05  # The tolerated fraction of detected duplicates that are coincidences.
MIN_TARGET_AGREEMENT = 0.9  # Duplicates have equal targets; repeated measurements do not.
MIN_IDENTIFIER_ROWS = 20
MIN_IDENTIFIER_DENSITY = 0.5  # The fraction of the integers in its range that a row number uses.
_IDENTIFIER_NAME = re.compile(r"(.*[\W_])?[iI][dD]|.*[a-z]I[dD]")


@np.errstate(over="ignore", invalid="ignore")
def find_identifier_columns(schema: Schema, rows: ParsedRows) -> list[int]:
    """Return the indices of the numeric columns that look like row numbers or database keys.

    Such a column holds a different integer in every row. It is also nearly consecutive, sorted,
    or named like "id" or "customerId". The only used column of a table is never an identifier.
    """
    if len(rows) < MIN_IDENTIFIER_ROWS or schema.statistics.is_used.sum() < 2:
        return []
    spans = schema.statistics.maximum - schema.statistics.minimum + 1
    candidates = np.flatnonzero((spans >= len(rows)) & (spans % 1 == 0))

    def is_identifier(index: int, cells: np.ndarray) -> bool:
        is_integer = schema.columns[index].kind == "number" and (cells % 1 == 0).all()
        is_consecutive = len(rows) >= MIN_IDENTIFIER_DENSITY * spans[index]
        is_named = schema.names and _IDENTIFIER_NAME.fullmatch(schema.names[index])
        is_key = is_consecutive or is_named or (np.diff(cells) > 0).all()
        return bool(is_integer and is_key and pd.Index(cells).is_unique)

    return [i for i, cells in iterate_columns(rows.values, candidates) if is_identifier(i, cells)]


def find_duplicate_rows(schema: Schema, rows: ParsedRows, y: np.ndarray) -> np.ndarray:
    """Return an id for each row, starting at 0, that only its duplicates share.

    Identifier columns are ignored. Equal rows are not always duplicates: in a table of a few
    coarse columns they occur by chance, and new rows will equal them too. Equal rows count as
    duplicates only if they occur significantly more often than independent columns would explain,
    and if their targets agree.
    """
    is_compared, indices = schema.statistics.is_used.copy(), np.arange(len(rows))
    is_compared[find_identifier_columns(schema, rows)] = False
    row_ids = _factorize_rows(rows, is_compared)
    _, first_indices, counts = np.unique(row_ids, return_index=True, return_counts=True)
    if not MIN_DISTINCT_ROWS <= len(counts) < len(rows):
        return indices

    # The p-value is the Poisson probability of at least `counts - 1` further occurrences of a row.
    # Free text does not repeat by chance.
    log_probabilities = _compute_log_probabilities(schema, rows.values, is_compared, row_ids)
    expected_counts = 0 if rows.texts else len(rows) * np.exp(log_probabilities[first_indices])
    p_values = np.where(counts > 1, special.pdtrc(np.maximum(counts - 2, 0), expected_counts), 1)
    is_duplicated = stats.false_discovery_control(p_values) < FALSE_DISCOVERY_RATE
    originals = np.where(is_duplicated[row_ids], first_indices[row_ids], indices)
    is_agreeing = (y == y[originals]).reshape(len(y), -1).all(axis=1)[originals != indices]
    has_duplicates = is_agreeing.sum() >= MIN_TARGET_AGREEMENT * len(is_agreeing)
    return pd.factorize(originals)[0] if has_duplicates else indices


def _factorize_rows(rows: ParsedRows, is_compared: np.ndarray) -> np.ndarray:
    """Return an id that rows share if their text and the columns in `is_compared` are equal."""
    rng = np.random.default_rng(0)
    odd_numbers = 2 * rng.integers(2**63, size=len(is_compared), dtype=np.uint64) + 1
    blocks = (rows.values[block] for block in split_rows(rows.values))
    hashes = np.concatenate([_hash_cells(block) @ (odd_numbers * is_compared) for block in blocks])
    for strings in rows.texts.values():
        hashes = pd.util.hash_array(hashes) + pd.util.hash_array(strings)
    return pd.factorize(hashes)[0]


def _hash_cells(values: Matrix) -> Matrix:
    if isinstance(values, np.ndarray):
        return pd.util.hash_array(values.astype(float).ravel()).reshape(values.shape)
    return sparse.csr_array((_hash_cells(values.data), values.indices, values.indptr), values.shape)


def _compute_log_probabilities(
    schema: Schema, values: Matrix, is_compared: np.ndarray, row_ids: np.ndarray
) -> np.ndarray:
    """Return each row's log probability if the compared columns were sampled independently."""
    row_count, columns = len(row_ids), np.flatnonzero(is_compared)
    if not isinstance(values, np.ndarray):  # The zeros of a sparse matrix are given probability 1.
        cells = values[:, columns].tocoo()
        codes = pd.factorize(_hash_cells(cells.data) + cells.col.astype(np.uint64))[0]
        return np.bincount(cells.row, np.log(np.bincount(codes)[codes] / row_count), row_count)

    distinct_count, copy_counts = row_ids.max() + 1, np.bincount(row_ids)[row_ids]
    # Columns that each nearly identify a row, such as a town and its postcode, count once.
    keys = [index for index in columns if 2 * len(schema.columns[index].levels) > distinct_count]
    log_probabilities = np.zeros(row_count)
    for index in np.setdiff1d(columns, keys[1:]):
        codes = pd.factorize(values[:, index], use_na_sentinel=False)[0]
        counts = np.bincount(codes)
        # A value that occurs only in the copies of one row is no evidence that it is common. It
        # gets at most the Good-Turing estimate for a value that was seen once.
        good_turing_count = 2 * int(np.sum(counts > 1)) / max(int(np.sum(counts == 1)), 1)
        limits = np.where(counts[codes] == copy_counts, good_turing_count, np.inf)
        log_probabilities += np.log(np.minimum(counts[codes], limits) / row_count)
    return log_probabilities
