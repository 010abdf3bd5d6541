"""Explains the prediction for one image, or for each in a folder, as JSON and as a page.

coe explain --model=timm:resnet18.a1_in1k --image=dog.jpg --workdir=run/

A model and a photo are enough. The work folder's fit, atlas and audit add to the explanation, if it
has them. --images, or another flag of coe atlas, builds an atlas first.
"""

from absl import flags

from .inputs.folders import list_photos
from .launching.app import launch
from .options import shared, values
from .reports.writers import write_explanations

shared.takes(*shared.OF_THE_MODEL, *shared.OF_THE_ATLAS, *shared.OF_THE_BACKEND)
shared.takes(shared.CIRCUIT, shared.CHAIN)

_TRACING = "layers", "ranking", "preset"
_IMAGE = flags.DEFINE_string("image", None, "The photo, or a folder of photos, to explain.")
_LABEL = flags.DEFINE_string("label", None, "The true class; by default the class folder's.")
_AGAINST = flags.DEFINE_string(
    "against", None, "A class to set it against; by default the label or the runner-up."
)
_JUDGE = flags.DEFINE_bool("judge", False, "Also has the back end score each narrative.")


@values.in_turn
def main() -> None:
    """Explains the photos of --image and writes their pages."""
    if not _IMAGE.value:
        raise ValueError("Give the photo or folder to explain: --image=dog.jpg")
    run, backend, of_the_atlas = values.open_run(), values.backend(), vars(values.atlas_arguments())
    if not shared.CHAIN.value:
        shared.refuse(
            [*shared.OF_THE_ATLAS, shared.IMAGES, shared.CIRCUIT, _JUDGE, *shared.OF_THE_BACKEND],
            "with --nochain",
        )
    list_photos(_IMAGE.value)  # a wrong path should not wait for the atlas
    remembered = run.folder.remembered()
    has_photos = of_the_atlas["images"] or remembered.images or remembered.probe_images
    # Without photos there can be no atlas, but these three also say how to trace one circuit.
    traced = {} if has_photos else {name: of_the_atlas.pop(name) for name in _TRACING}
    if any(of_the_atlas.values()):
        run.atlas(**of_the_atlas, backend=backend)
    explanations = run.explain_all(
        _IMAGE.value,
        label=_LABEL.value,
        against=_AGAINST.value,
        chain=shared.CHAIN.value,
        judge=_JUDGE.value,
        backend=backend,
        circuit=shared.CIRCUIT.value,
        **traced,
    )
    page = write_explanations(explanations, run.workdir)
    if len(explanations) == 1:
        print(explanations[0].text, end="\n\n")
    else:
        print("\n".join(f"{result.image}: {result.prediction}" for result in explanations))
    print(f"Page: {page}")


if __name__ == "__main__":
    launch(main, stages={"Circuits": 2, "Describing": 3, "Explaining": 2})
