"""Computes Concept Polysemanticity Entropy from atoms (CoE, Eq. 8, 9 and S1 to S4)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from coe_jax.arrays import ArrayLike, as_float, is_traced
from coe_jax.composing import kernel, row_kernel

_LEAST_COUNT = 1e-12  # below which the entropy is linear, so that its slope at zero is finite


def _counts(counts: ArrayLike) -> Array:
    """Returns counts as float32. Raises if they lack an axis of atoms, or are negative or NaN."""
    counts = as_float(counts)
    if counts.ndim == 0:
        raise ValueError("counts needs a last axis of atoms, but is a single number.")
    if not is_traced(counts) and counts.size and not counts.min() >= 0:
        raise ValueError("counts must not be negative or NaN; pad them with zeros.")
    return counts


def _padding(counts: Array, n_images: int | Array, padded: bool) -> tuple[Array, Array]:
    """Counts the distinct atoms, and the padding atoms. A count c below 1 is c of an atom."""
    distinct = jnp.sum(jnp.minimum(counts, 1), axis=-1)
    return distinct, jnp.maximum(n_images - distinct, 0) * padded


@functools.partial(jax.jit, static_argnames="padded")
def _probabilities(counts: Array, n_images: int | Array, padded: bool) -> Array:
    """Divides each count by the channel's total, which includes any padding atoms (Eq. 8)."""
    _, padding = _padding(counts, n_images, padded)
    total = counts.sum(axis=-1) + padding
    return counts / jnp.where(total > 0, total, 1)[..., None]


@row_kernel
def atom_probabilities(
    counts: ArrayLike, n_images: int = 15, *, padded: bool = True
) -> Float[Array, "*channels atoms"]:
    """Returns each atom's share of a channel's atoms (Eq. 8).

    Args:
        counts: (..., atoms), zero-padded.
        n_images: Patches per channel. Atoms of count 1 are added until there are this many.
        padded: Whether to add those.

    Returns:
        (..., atoms). With padding they sum to less than 1; the padding atoms hold the rest.

    >>> [round(float(p), 3) for p in atom_probabilities([4, 2], n_images=4)]
    [0.5, 0.25]
    """
    return _probabilities(_counts(counts), n_images, padded)


@functools.partial(jax.jit, static_argnames="padded")
def _entropy(counts: Array, n_images: int | Array, padded: bool) -> Array:
    """Returns the entropy of each channel's atoms, on CPE's scale; NaN without atoms (Eq. 9)."""
    distinct, padding = _padding(counts, n_images, padded)
    total = jnp.where(distinct > 0, counts.sum(axis=-1) + padding, 1)
    # −Σ p·ln p = ln T − Σ c·ln c / T, to which padding atoms, of count 1, add nothing.
    weighted = jnp.sum(counts * jnp.log(jnp.maximum(counts, 1)), axis=-1)
    # Counts below 1 add to the entropy, beyond what whole atoms can have.
    thinness = -jnp.sum(counts * jnp.log(jnp.clip(counts, _LEAST_COUNT, 1)), axis=-1)
    scale = jnp.log(jnp.maximum(distinct + padding, 2))
    of_whole = (jnp.log(total) - weighted / total) / scale
    rounding = jax.lax.stop_gradient(jnp.clip(of_whole, 0, 1) - of_whole)
    return jnp.where(distinct > 0, of_whole + rounding + thinness / total / scale, jnp.nan)


@row_kernel
def cpe(counts: ArrayLike, n_images: int = 15, *, padded: bool = True) -> Float[Array, "*channels"]:
    """Computes each channel's Concept Polysemanticity Entropy (Eq. 9).

    It runs from 0 for a channel with one meaning to 1 for one whose atoms never repeat.

    Args:
        counts: (..., atoms), zero-padded. A channel without any atom gives NaN. They need not be
            whole: the result is continuous in them, with finite gradients, so it can be a loss.
            Counts below 1 are spread more thinly than whole atoms can be, and can take it above 1.
        n_images: Patches per channel. Atoms of count 1 are added until there are this many.
        padded: Without padding, the counts of raw atoms give the paper's naive CPE, and those
            of `cluster_atoms` its clustered CPE.

    Returns:
        (...), one entropy per channel.

    >>> [round(float(h), 6) for h in cpe([[15, 15, 15], [45, 0, 0]])]
    [0.703501, 0.433578]
    """
    return _entropy(_counts(counts), n_images, padded)


@kernel
@jax.jit
def mean_cpe(by_layer: list[Array]) -> tuple[Float[Array, " layers"], Float[Array, ""]]:
    """Averages the channels' CPE over each layer and over the model, leaving NaN out.

    The model's is the mean of its layers, so a wide layer counts no more than a narrow one.

    Args:
        by_layer: For each layer, its channels' CPE, (channels,).

    Returns:
        The layers' CPE, (layers,), and the model's, a scalar.

    >>> layers, model = mean_cpe([jnp.array([0.25]), jnp.array([0.5, 1.0, jnp.nan])])
    >>> layers.tolist(), float(model)
    ([0.25, 0.75], 0.5)
    """
    layers = jnp.stack([jnp.nanmean(as_float(channels)) for channels in by_layer])
    return layers, jnp.nanmean(layers)


@jax.jit
@functools.partial(jnp.vectorize, signature="(a),(a,a)->(a),(a)")
def _cluster(counts: Array, entails: Array) -> tuple[Array, Array]:
    """Computes `cluster_atoms` from arrays that have been checked."""
    present = counts > 0
    same = (entails & entails.T) | jnp.eye(len(counts), dtype=bool)

    def gather(leaders: Array, atom: Array) -> tuple[Array, None]:
        """Lets an unassigned atom lead a cluster of the unassigned atoms that mean the same."""
        free = present & (leaders < 0)
        joins = free[atom] & free & same[atom]
        return jnp.where(joins, atom, leaders), None

    commonest_first = jnp.argsort(-counts, stable=True)
    unassigned = jnp.full(len(counts), -1, commonest_first.dtype)
    leaders, _ = jax.lax.scan(gather, unassigned, commonest_first)
    return jnp.zeros_like(counts).at[leaders].add(counts), leaders


@row_kernel
def cluster_atoms(
    counts: ArrayLike, entails: ArrayLike
) -> tuple[Float[Array, "*channels atoms"], Int[Array, "*channels atoms"]]:
    """Merges atoms that entail each other into clusters, each named by its commonest atom.

    Args:
        counts: (..., atoms), zero-padded.
        entails: (..., atoms, atoms), true where the row's atom entails the column's.

    Returns:
        Each cluster's count at the position of the atom that names it, and for every atom that
        position (−1 for padding). An atom stays in the first cluster that takes it.

    >>> merged, leaders = cluster_atoms([2, 5, 1], [[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    >>> merged.tolist(), leaders.tolist()
    ([0.0, 7.0, 1.0], [1, 1, 2])
    """
    counts, entails = _counts(counts), jnp.asarray(entails, bool)
    atoms = counts.shape[-1]
    if entails.shape[-2:] != (atoms, atoms):
        raise ValueError(f"entails {entails.shape} must pair the atoms of counts {counts.shape}.")
    return _cluster(counts, entails)
