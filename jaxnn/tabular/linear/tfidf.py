"""TF-IDF features of free text. Terms are hashed, so a model stores none of them as text."""

import unicodedata
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from jaxnn.schema.parsing import UNSPACED_SCRIPT_RANGES

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import HashingVectorizer

HASH_COUNT = 2**31 - 1
MARK_CODE_POINTS = range(0x300, 0x20000)  # These contain the combining marks of every script.


class HashedTfidf(NamedTuple):
    """The TF-IDF encoder of one column.

    Attributes:
        column: The index of the column.
        max_ngram: 1 for single words, or 2 to include bigrams.
        keeps_marks: Whether combining marks are part of a word. False in older model files.
        hashes: The sorted hashes of the vocabulary.
        idf: The inverse document frequency of each term.
    """

    column: np.ndarray
    max_ngram: np.ndarray
    keeps_marks: np.ndarray
    hashes: np.ndarray
    idf: np.ndarray

    def transform(self, strings: np.ndarray) -> sparse.csr_array:
        """Return a row of unit norm for each string, or zeros if it has no known term."""
        return self.weight_counts(count_terms(strings, int(self.max_ngram), bool(self.keeps_marks)))

    def weight_counts(self, counts: sparse.csr_matrix) -> sparse.csr_array:
        terms = np.searchsorted(self.hashes, counts.indices).clip(max=len(self.hashes) - 1)
        is_known = self.hashes[terms] == counts.indices
        rows, terms = counts.tocoo().row[is_known], terms[is_known].astype(np.int32)
        values = (1 + np.log(counts.data[is_known])) * self.idf[terms]
        values /= np.sqrt(np.bincount(rows, values**2))[rows]
        return sparse.csr_array((values, (rows, terms)), (counts.shape[0], len(self.hashes)))


def count_terms(strings: np.ndarray, max_ngram: int, keeps_marks: bool = True) -> sparse.csr_matrix:
    return _build_vectorizer(max_ngram, keeps_marks).transform(strings)


def fit_tfidf(
    column: int, max_ngram: int, counts: sparse.csr_matrix, max_term_count: int
) -> HashedTfidf:
    """Keep the most frequent terms that occur in at least two rows and are absent from two."""
    row_count = counts.shape[0]
    hashes, frequencies = np.unique(counts.indices, return_counts=True)
    frequencies[frequencies > row_count - 2] = 0
    term_count = min(max_term_count, np.count_nonzero(frequencies > 1))
    vocabulary = np.sort(np.argsort(-frequencies, kind="stable")[:term_count])
    smoothed_frequencies = 1 + frequencies[vocabulary]
    idf = 1 + np.log((1 + row_count) / smoothed_frequencies)
    settings = np.array(column), np.array(max_ngram), np.array(True)
    return HashedTfidf(*settings, hashes[vocabulary], idf.astype(np.float32))


@cache
def _build_vectorizer(max_ngram: int, keeps_marks: bool) -> HashingVectorizer:
    """A token is a word, or one character of a script that has no spaces between words."""
    from sklearn.feature_extraction.text import HashingVectorizer

    character, letter = f"[{UNSPACED_SCRIPT_RANGES}]", rf"[^\W{UNSPACED_SCRIPT_RANGES}]"
    pattern = f"{character}|{letter}+"
    if keeps_marks:
        marks = "".join(c for c in map(chr, MARK_CODE_POINTS) if unicodedata.category(c)[0] == "M")
        mark = rf"(?:(?![\0-\u02ff])[{marks}])"  # The lookahead skips the slow class in Latin text.
        pattern = f"{character}{mark}*|{letter}+(?:{mark}{letter}*)*"
    return HashingVectorizer(
        token_pattern=pattern,
        ngram_range=(1, max_ngram),
        n_features=HASH_COUNT,
        alternate_sign=False,
        norm=None,
        dtype=np.float32,
    )
