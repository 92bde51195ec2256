"""Factored representations of the per-example gradients of one parameter array.

Each representation computes squared norms, inner products between examples and a weighted sum
without materializing one full gradient per example.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnn.core.matmul import matmul, transposed_matmul


def _merge_output_axis(array: Array) -> Array:
    """Reshape `array` from (outputs, rows, ..., units) to (rows, ..., outputs × units)."""
    return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)


def _flatten_rows(array: Array) -> Array:
    return array.reshape(len(array), -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DensePerExampleGradient:
    """Materialized per-example gradients, as for a bias: that of row r is `gradients[r]`."""

    gradients: Array

    def compute_squared_norms(self) -> Array:
        return (_flatten_rows(self.gradients) ** 2).sum(axis=1)

    def compute_inner_products(self, other: DensePerExampleGradient) -> Array:
        return matmul(_flatten_rows(self.gradients), _flatten_rows(other.gradients).T)

    def compute_weighted_sum(self, weights: Array) -> Array:
        weighted = _flatten_rows(self.gradients) * weights[:, None]
        return weighted.sum(axis=0).reshape(self.gradients.shape[1:])

    def merge_outputs(self) -> DensePerExampleGradient:
        """Merge a leading axis of network outputs, so that inner products sum over that axis."""
        flattened = self.gradients.reshape(*self.gradients.shape[:2], -1)
        return DensePerExampleGradient(_merge_output_axis(flattened))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outer:
    """Per-example gradients of a weight matrix: row r has the outer product of `x[r]`, `delta[r]`.

    Args:
        x: The layer's inputs, with shape (rows, inputs).
        delta: The gradient with respect to `x @ W`, with shape (rows, outputs).

    >>> gradients = jaxnn.analysis.Outer(jnp.array([[3.0, 4.0]]), jnp.array([[2.0]]))
    >>> print(gradients.compute_squared_norms())
    [100.]
    """

    x: Array
    delta: Array

    def compute_squared_norms(self) -> Array:
        return (self.x**2).sum(axis=1) * (self.delta**2).sum(axis=1)

    def compute_inner_products(self, other: Outer) -> Array:
        return matmul(self.x, other.x.T) * matmul(self.delta, other.delta.T)

    def compute_weighted_sum(self, weights: Array) -> Array:
        return transposed_matmul(self.x, self.delta * weights[:, None])

    def merge_outputs(self) -> Outer:
        return Outer(self.x[0], _merge_output_axis(self.delta))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EmbeddingPerExampleGradient:
    """Sparse per-example gradients of `table`: row r adds `dy[r, k]` at index `index[r, k]`."""

    index: Array
    dy: Array
    table: Array

    def compute_squared_norms(self) -> Array:
        # An example's lookups of the same index add up before they are squared.
        is_same_index = self.index[:, :, None] == self.index[:, None, :]
        return (self.dy * matmul(is_same_index.astype(self.dy.dtype), self.dy)).sum(axis=(1, 2))

    def compute_inner_products(self, other: EmbeddingPerExampleGradient) -> Array:
        lookup_count = self.index.shape[1]

        def add_lookup_pair(pair_index: Array, total: Array) -> Array:
            k, j = pair_index // lookup_count, pair_index % lookup_count
            is_same_index = self.index[:, k, None] == other.index[None, :, j]
            return total + is_same_index * matmul(self.dy[:, k], other.dy[:, j].T)

        zeros = jnp.zeros((len(self.dy), len(other.dy)), self.dy.dtype)
        return lax.fori_loop(0, lookup_count**2, add_lookup_pair, zeros)

    def compute_weighted_sum(self, weights: Array) -> Array:
        return jnp.zeros_like(self.table).at[self.index].add(self.dy * weights[:, None, None])

    def merge_outputs(self) -> EmbeddingPerExampleGradient:
        return EmbeddingPerExampleGradient(
            self.index[0], _merge_output_axis(self.dy), self.table[0]
        )


# This is a union and not a `type` alias because `isinstance` uses it.
PerExampleGradient = DensePerExampleGradient | Outer | EmbeddingPerExampleGradient
