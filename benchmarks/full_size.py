"""The temporaries of each kind of fit at the size of ResNet-50 on ImageNet. Nothing is run.

python -m benchmarks.full_size
"""

import functools

import jax
from absl import app

import coe_jax

ROWS, FEATURES, CONCEPTS, CLASSES = 1_281_167, 2048, 4500, 1000
_OPTIONS = {
    "default": {},
    "adam": {"preset": "paper", "solver": "adam"},
    "sparse": {"concepts_per_class": 10},
}
PROGRAMS = (*_OPTIONS, "weighted", "bootstrap")


def traced(name):
    """One of `PROGRAMS`, traced on shapes alone."""
    shapes = (ROWS, FEATURES), (ROWS, CONCEPTS), (CLASSES, FEATURES), (CLASSES,), (ROWS,)
    *given, weights = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    if name == "bootstrap":
        return jax.jit(coe_jax.bootstrap).trace(jax.eval_shape(coe_jax.fit, *given), *given[:2])
    if name == "weighted":
        return jax.jit(coe_jax.fit).trace(*given, weights=weights)
    return jax.jit(functools.partial(coe_jax.fit, **_OPTIONS[name])).trace(*given)


def main(_):
    print(f"Compiled for {jax.devices()[0].device_kind}")
    for name in PROGRAMS:
        memory = traced(name).lower().compile().memory_analysis()
        given, scratch = memory.argument_size_in_bytes / 1e9, memory.temp_size_in_bytes / 1e9
        print(f"{name}: inputs {given:.1f} GB, temporaries {scratch:.1f} GB")


if __name__ == "__main__":
    app.run(main)
