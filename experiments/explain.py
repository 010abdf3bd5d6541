"""Explains the prediction for one image, or for each in a folder, as JSON and as a page.

coe explain --workdir=run/ --image=dog.jpg

It uses the work folder's fit and atlas. --images names the probe photos for a new atlas.
"""

from absl import flags

from .inputs.folders import list_photos
from .launching.app import launch
from .options import shared, values
from .reports.writers import write_explanations

shared.takes(*shared.OF_THE_MODEL, *shared.OF_THE_ATLAS, *shared.OF_THE_BACKEND)
shared.takes(shared.CIRCUIT, shared.CHAIN)

_IMAGE = flags.DEFINE_string("image", None, "The photo, or a folder of photos, to explain.")
_LABEL = flags.DEFINE_string("label", None, "The true class; by default the class folder's.")
_AGAINST = flags.DEFINE_string(
    "against", None, "A class to set it against; by default the label or the runner-up."
)
_JUDGE = flags.DEFINE_bool("judge", False, "Also has the back end score each narrative.")


@values.in_turn
def main() -> None:
    """Explains the photos of --image and writes their pages; atlas flags first build an atlas."""
    if not _IMAGE.value:
        raise ValueError("Give the photo or folder to explain: --image=dog.jpg")
    run, backend, of_the_atlas = values.open_run(), values.backend(), vars(values.atlas_arguments())
    if not shared.CHAIN.value:
        shared.refuse(
            [*shared.OF_THE_ATLAS, shared.CIRCUIT, _JUDGE, *shared.OF_THE_BACKEND], "with --nochain"
        )
    list_photos(_IMAGE.value)  # a wrong path should not wait for the atlas
    if shared.CHAIN.value and any(of_the_atlas.values()):
        run.atlas(**of_the_atlas, backend=backend)
    explanations = run.explain_all(
        _IMAGE.value,
        label=_LABEL.value,
        against=_AGAINST.value,
        chain=shared.CHAIN.value,
        judge=_JUDGE.value,
        backend=backend,
        circuit=shared.CIRCUIT.value,
    )
    page = write_explanations(explanations, run.workdir)
    if len(explanations) == 1:
        print(explanations[0].text, end="\n\n")
    else:
        print("\n".join(f"{result.image}: {result.prediction}" for result in explanations))
    print(f"Page: {page}")


if __name__ == "__main__":
    launch(main, stages={"Channels": 4, "Circuits": 2, "Describing": 3, "Explaining": 2})
