"""Asks whether the model relies on a thing: a phrase, what some photos show, or your own edit.

coe ask --workdir=run/ --phrase=water

The answer joins the work folder's audit, which is run first if there is none.
"""

from absl import flags

from .launching.app import launch
from .options import shared, values
from .reports.audit import PAGE

shared.takes(*shared.OF_THE_MODEL, shared.EXAMPLES, shared.FAIL_ON_SUSPECT)

_PHRASE = flags.DEFINE_string("phrase", None, 'Words for the thing, such as "water".')
_MASKS = flags.DEFINE_string(
    "example_masks", None, "Where it lies in the examples: a folder of masks, or a table of boxes."
)
_EDIT = flags.DEFINE_string("edit", None, "python:MODULE:FUNCTION, from picture to picture.")
_FORGET = flags.DEFINE_bool("forget", False, "Drops the question from this and later audits.")


@values.in_turn
def main() -> None:
    """Asks the question and prints the answer, with the audit's verdict as it now stands."""
    run = values.open_run()
    question = {"phrase": _PHRASE.value, "examples": shared.EXAMPLES.value, "edit": _EDIT.value}
    if _FORGET.value:
        audit = run.forget(**question)
    else:
        answer = run.ask(shared.IMAGES.value, **question, example_masks=_MASKS.value)
        print(answer.text, end="\n\n")
        for number, finding in zip(answer.numbers, answer.findings, strict=True):
            print(f'Finding {number} is its trial for "{finding.class_name}".')
        audit = run.load_audit()
    print(f"{audit.verdict}\n\nPage: {run.workdir / PAGE}")
    values.exit_with(audit.outcome)


if __name__ == "__main__":
    launch(main)
