"""Measures which of thousands of words are really to be seen in the regions of a photo.

A cosine only says that a word suits one photo better than another: "corn" suits sunflowers better
than roses. So all words compete for each region, and a word is present as far as it wins. Three
corrections keep an encoder's typical mistakes from winning:

- A region shows one object. Of the objects' and the classes' names only the best competes, so
  that a seal does not also show a little "walrus".
- A word that resembles that best name scores high for the resemblance alone ("broken seal"), so
  part of what they share is taken off.
- A word needs its topic to be in the photo: a bird's breast is not "orange fur". And a word
  that is seldom true needs more evidence than a plain one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from coe_jax.arrays import ArrayLike, matmul, unit_rows
from coe_jax.bottleneck.targets import SHARPNESS

_SUBJECT_LEAD = 0.015  # in cosine: a photo is far likelier to show a class than its look-alike
_RESEMBLANCE_DISCOUNT = 0.25  # the share taken off what a word owes to the region's best name
# A topic with this share of the leading topic's presence is taken to be in the photo.
_ESTABLISHED = 1 / 5
_STRICTNESS = 2


class Lexicon(NamedTuple):
    """The words that compete for a region, with their kinds, topics and base rates."""

    embeddings: ArrayLike  # (words, width)
    objects: ArrayLike  # marks the words of which a region shows only one
    things: ArrayLike  # marks objects and scenes, which tell a topic better than parts do
    topics: ArrayLike  # (words, topics), 1 where a word belongs; several topics may hold it
    base_rates: ArrayLike  # how likely each word is, beside a plain one of its topic
    floors: ArrayLike  # the least that a word's topic counts as being there, from 0 to 1
    signals_topic: ArrayLike  # marks the words whose presence shows that their topic is there
    subjects: ArrayLike  # (classes, width), their names


def _topic_priors(logits: Array, lexicon: Lexicon) -> Float[Array, " words"]:
    """Returns each word's prior: its base rate, times how far its topic is in the photo.

    `logits` are (regions, words). A topic is judged by all the words that signal it alone, and
    again by only the things among them.
    """
    topic_words = lexicon.signals_topic & (lexicon.topics.sum(axis=1) == 1)

    def shares(competing: Array) -> Array:
        """Returns each topic's mean share of the regions when only the marked words compete."""
        by_word = jax.nn.softmax(jnp.where(competing, logits, -jnp.inf)).mean(axis=0)
        return matmul(by_word, lexicon.topics)

    by_topic = jnp.sqrt(shares(topic_words) * shares(topic_words & lexicon.things))
    established = jnp.minimum(by_topic / (_ESTABLISHED * by_topic.max()), 1) ** _STRICTNESS
    priors = jnp.maximum((lexicon.topics * established).max(axis=1), lexicon.floors)
    return jnp.maximum(priors, 1e-6) * lexicon.base_rates


@jax.jit
def word_z_scores(
    regions: Float[Array, "regions width"],
    vocabulary: Float[Array, "words width"],
    texts: Float[Array, "texts width"],
    bonus: Array | float = 0,
) -> Float[Array, "regions texts"]:
    """Z-scores each text's cosine with a region, plus `bonus`, among the vocabulary's cosines."""
    regions = unit_rows(regions)
    known, cosines = (
        matmul(regions, unit_rows(embeddings).T) for embeddings in (vocabulary, texts)
    )
    spread = jnp.maximum(known.std(axis=1, keepdims=True), 1e-6)
    return (cosines + bonus - known.mean(axis=1, keepdims=True)) / spread


@jax.jit
def word_z_scores_in_photos(
    regions: Float[Array, "regions width"], photos: Float[Array, "regions width"], lexicon: Lexicon
) -> Float[Array, "regions words"]:
    """Z-scores each word in each region, marked down as far as the photo lacks the word's topic.

    `photos` holds the embedding of each region's whole photo.
    """
    words = lexicon.embeddings
    of_photos = SHARPNESS * matmul(unit_rows(photos), unit_rows(words).T)
    priors = jax.vmap(lambda logits: _topic_priors(logits[None], lexicon))(of_photos)
    return word_z_scores(regions, words, words, jnp.log(priors) / SHARPNESS)


@jax.jit
def word_presence(regions: Float[Array, "regions width"], lexicon: Lexicon) -> Array:
    """Returns each word's share of each region of one photo, (regions, words). A row sums to 1."""
    regions, words = unit_rows(regions), unit_rows(lexicon.embeddings)
    subjects, centre = unit_rows(lexicon.subjects), words.mean(axis=0)
    cosines = matmul(regions, words.T)
    priors = _topic_priors(SHARPNESS * cosines, lexicon)

    as_objects = jnp.where(lexicon.objects, cosines + jnp.log(priors) / SHARPNESS, -jnp.inf)
    as_subjects = matmul(regions, subjects.T) + _SUBJECT_LEAD
    winners = jnp.concatenate([as_objects, as_subjects], axis=1).argmax(axis=1)
    shown = unit_rows(jnp.concatenate([words, subjects])[winners] - centre)
    along = jnp.maximum(jnp.sum(regions * shown, axis=1, keepdims=True), 0)
    resemblance = along * jnp.maximum(matmul(shown, (words - centre).T), 0)

    logits = SHARPNESS * (cosines - _RESEMBLANCE_DISCOUNT * resemblance) + jnp.log(priors)
    competing = ~lexicon.objects | (jnp.arange(len(words)) == winners[:, None])
    return jax.nn.softmax(jnp.where(competing, logits, -jnp.inf))


@jax.jit
def weighted_presence(
    regions: Float[Array, "images regions width"],
    weights: Float[Array, "images regions"],
    lexicon: Lexicon,
) -> Float[Array, "images words"]:
    """Averages each photo's `word_presence` over its regions, with these weights."""

    def of_photo(photo: tuple[Array, Array]) -> Array:
        photo_regions, photo_weights = photo
        shares = photo_weights / jnp.maximum(photo_weights.sum(), 1e-30)
        return matmul(shares, word_presence(photo_regions, lexicon))

    return jax.lax.map(of_photo, (regions, weights))
