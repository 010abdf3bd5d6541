"""Defines the flags that several commands share. Each command says which of them it takes."""

from collections.abc import Iterable

from absl import flags

from bridge.models.hardware import PRECISIONS
from coe_jax.bottleneck import OUTPUTS

from ..language.endpoint.backend import Endpoint
from ..pipelines.chain.circuits import RULES
from ..workdir.settings import MASKS, RANKINGS

# This makes `takes` declare key flags for the command that calls it, and not for this module.
flags.disclaim_key_flags()

# Where the work is done. Every command takes these.
WORKDIR = flags.DEFINE_string("workdir", None, "Folder for the results and the cache.")
DEVICE = flags.DEFINE_string("device", "auto", "auto, cpu, cuda or cuda:N, for torch and JAX.")
PRECISION = flags.DEFINE_enum(
    "precision", "auto", PRECISIONS, "Of encoder and captioner. auto takes the faster one."
)

# The classifier, the encoder and the photos. The work folder remembers them.
MODEL = flags.DEFINE_string(
    "model",
    None,
    "timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, open_clip:… or python:MODULE:FACTORY.",
)
CHECKPOINT = flags.DEFINE_string("checkpoint", None, "Fine-tuned weights for that architecture.")
WEIGHTS = flags.DEFINE_string("weights", None, "The part of the checkpoint that is the model.")
PREPROCESS = flags.DEFINE_string(
    "preprocess", None, 'Changes to the model\'s own, as in "size=128 crop=1 mean=0.5 std=0.5".'
)
LEVELS = flags.DEFINE_string(
    "levels", None, "For photos of more than 8 bits: BLACK:WHITE, or each for every photo's own."
)
CLASS_NAMES = flags.DEFINE_string(
    "class_names", None, "File of the model's classes, in output order."
)
ENCODER = flags.DEFINE_string(
    "encoder", None, "hf:NAME or open_clip:ARCHITECTURE:WEIGHTS. SigLIP by default."
)
TRUST_ENCODER = flags.DEFINE_bool(
    "trust_encoder", None, "Uses its built-in words even if it cannot tell the classes by name."
)
IMAGES = flags.DEFINE_string(
    "images", None, "Folder of photos: flat, by class, or train/ and val/. Or a CSV of path,label."
)
LOGITS = flags.DEFINE_string("logits", None, "The key or position of the output with the scores.")
MULTI_LABEL = flags.DEFINE_string(
    "multi_label", None, "If the outputs are independent labels, the one to explain."
)
OUTPUT_KIND = flags.DEFINE_enum(
    "outputs", None, OUTPUTS, "Exclusive classes, as at first; independent labels; or values."
)
BATCH_SIZE = flags.DEFINE_integer("batch_size", None, "Images per pass; 8 on a CPU, 64 on a GPU.")
OF_THE_CLASSIFIER = CHECKPOINT, WEIGHTS, PREPROCESS, LOGITS, MULTI_LABEL
OF_PHOTOS = (MODEL, *OF_THE_CLASSIFIER, IMAGES, LEVELS, ENCODER, TRUST_ENCODER, BATCH_SIZE)
OF_THE_MODEL = (*OF_PHOTOS, CLASS_NAMES, OUTPUT_KIND)

# What a fit or an audit is computed from and scored on.
CLASSES = flags.DEFINE_list(
    "classes", None, "Names, WordNet ids or outputs; a file of them; or all. Default: the folders'."
)
TEST_IMAGES = flags.DEFINE_string("test_images", None, "Photos to score on.")
CONCEPTS = flags.DEFINE_string("concepts", None, "The concept bank: text, CSV or JSON.")
ANNOTATIONS = flags.DEFINE_string(
    "annotations", None, "CSV with a row per image or class, and a column per concept."
)
ARRAYS = flags.DEFINE_string("arrays", None, "An .npz file, in place of a model and photos.")
VALIDITY = flags.DEFINE_string(
    "validity", None, "Table of class, concept, weight, for X-Factuality."
)
VALIDITY_THRESHOLD = flags.DEFINE_float(
    "validity_threshold", None, "The least weight that counts as valid; at first 0."
)
OF_A_FIT = CONCEPTS, ANNOTATIONS, ARRAYS, TEST_IMAGES, VALIDITY, VALIDITY_THRESHOLD
PRESET = flags.DEFINE_string(
    "preset", None, "default, or paper for the paper's own method. Resets the options it covers."
)

# The atlas, which the work folder remembers, and a photo's circuit.
LAYERS = flags.DEFINE_list("layers", None, "Module names; by default four, from shallow to deep.")
RANKING = flags.DEFINE_enum("ranking", None, RANKINGS, "What picks a channel's images.")
MASK = flags.DEFINE_enum(
    "masks", None, MASKS, "The layer's own map (default), or the paper's slower pixel heatmap."
)
OF_THE_ATLAS = LAYERS, RANKING, MASK, PRESET, ANNOTATIONS
CIRCUIT = flags.DEFINE_enum(
    "circuit", None, RULES, "Grows a circuit until it matters (default), or keeps the paper's rule."
)
CHAIN = flags.DEFINE_bool("chain", True, "If false, explains by CBM-zero's concepts alone.")

# An OpenAI-compatible server.
LLM_MODEL = flags.DEFINE_string("llm_model", None, "The model's name on that server.")
LLM_BASE_URL = flags.DEFINE_string("llm_base_url", None, "By default $OPENAI_BASE_URL, or OpenAI.")
LLM_KEY = flags.DEFINE_string(
    "llm_api_key_env", None, "The variable with the key. Only OpenAI gets OPENAI_API_KEY unasked."
)
LLM_CALLS = flags.DEFINE_integer("llm_max_calls", Endpoint.max_calls, "Cap on requests.", 0)
LLM_TOKENS = flags.DEFINE_integer("llm_max_tokens", Endpoint.max_tokens, "Cap on tokens.", 0)
LLM_AT_ONCE = flags.DEFINE_integer("llm_concurrency", Endpoint.concurrency, "Requests at once.", 1)
LLM_SHEET = flags.DEFINE_bool(
    "llm_contact_sheet", False, "For servers that take one image a request."
)
OF_THE_ENDPOINT = LLM_MODEL, LLM_BASE_URL, LLM_KEY, LLM_CALLS, LLM_TOKENS, LLM_AT_ONCE, LLM_SHEET

# The language back end. It is never remembered, so an endpoint is used only when asked for.
BACKEND = flags.DEFINE_enum(
    "backend", "local", ["local", "openai"], "openai sends images to an OpenAI-compatible server."
)
VOCABULARY = flags.DEFINE_string("vocabulary", None, "File of more words for the local describer.")
PROMPTS = flags.DEFINE_string("prompts", None, "Folder of prompts for --backend=openai.")
OF_THE_BACKEND = (BACKEND, VOCABULARY, PROMPTS, *OF_THE_ENDPOINT)

# What the papers' experiments compare, and on how much.
ENCODERS = flags.DEFINE_list("encoders", None, "Encoders to score the concepts with.")
MODELS = flags.DEFINE_list("models", None, "Models whose polysemanticity to compare.")
CHANNELS = flags.DEFINE_integer("channels", None, "Channels to describe per layer.", 1)
SAMPLES = flags.DEFINE_integer("samples", None, "Photos whose explanations are judged.", 1)
RATED = flags.DEFINE_integer("rated", None, "Photos whose explanations people are to rate.", 1)
PAIRS = flags.DEFINE_integer("pairs", None, "Pairs of channels that people are to compare.", 1)
RATINGS = flags.DEFINE_list("ratings", None, "The files that raters saved.")
OF_EXPERIMENTS = ENCODERS, MODELS, CHANNELS, SAMPLES, RATED, PAIRS, RATINGS

# Dividing the photos, or the fits of a sweep, among independent jobs.
SHARD_INDEX = flags.DEFINE_integer("shard_index", 0, "This job's share, counted from 0.")
NUM_SHARDS = flags.DEFINE_integer("num_shards", 1, "Jobs that share the work folder.", 1)
OF_SHARDS = SHARD_INDEX, NUM_SHARDS

EXAMPLES = flags.DEFINE_string(
    "examples", None, "ask: photos that have the thing. repair: labelled photos to learn from."
)
FAIL_ON_SUSPECT = flags.DEFINE_bool(
    "fail_on_suspect",
    False,
    "Exits with status 3 if there is a suspect, 4 without a verdict, and 5 if a review is due.",
)
OUTPUT = flags.DEFINE_string(
    "output", None, "A new file: .safetensors or .pt for repair, and .zip for export."
)

_ALL = [holder for holder in globals().values() if isinstance(holder, flags.FlagHolder)]


def takes(*holders: flags.FlagHolder) -> None:
    """Declares the shared flags of the calling command, for its --help and `refuse_others`."""
    for holder in (WORKDIR, DEVICE, PRECISION, *holders):
        flags.declare_key_flag(holder)


def refuse(holders: Iterable[flags.FlagHolder], where: str) -> None:
    """Raises if one of some flags was given. `where` ends the message, as in "with --arrays"."""
    for holder in holders:
        if not flags.FLAGS[holder.name].using_default_value:
            raise ValueError(f"--{holder.name} does nothing {where}. Leave it out.")


def refuse_others(command_module: str) -> None:
    """Raises if a shared flag was given that a command does not take."""
    taken = {flag.name for flag in flags.FLAGS.get_key_flags_for_module(command_module)}
    refuse([holder for holder in _ALL if holder.name not in taken], "in this command")
