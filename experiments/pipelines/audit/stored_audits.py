"""Whether a stored audit still holds, and a finding's cue from an audit of any format."""

from collections import Counter
from typing import Any

from ...cues.checks import read_cue
from ...cues.checks.palette import Palette
from ...cues.checks.processing import Processing
from ...cues.checks.region import Region
from ...cues.cue import Cue
from ...cues.masks import mask_from
from ...cues.trial import ROUND
from .audited import AuditedSet
from .findings import Audit, Finding

_PROCESSES = {"blur": "blur", "noise": "noise or grain"}


def check_matches(audit: Audit, audited: AuditedSet) -> None:
    """Photos may have moved or been renamed."""
    if [row["name"] for row in audit.classes] != audited.class_names:
        raise ValueError("The classes have changed since the audit; run coe audit again.")
    if audit.photos is None:
        return
    then, now = audit.photos, audited.record()
    for these, those in ((now, then), (then, now)):
        changed = Counter(tuple(row[1:]) for row in these) - Counter(tuple(r[1:]) for r in those)
        if names := [name for name, *rest in these if tuple(rest) in changed]:
            raise ValueError(
                f"The photos or their labels have changed since the audit, such as {names[0]}; "
                "run coe audit again."
            )


def _from_version_1(edit: dict[str, Any], audited: AuditedSet, controls: list[str]) -> Cue:
    """It named its photos, and had amounts of tone, saturation, blur or noise."""
    keys = dict(zip(audited.names, audited.keys, strict=True))
    if "masks" in edit:
        masks = {keys[name]: mask_from(own) for name, own in edit["masks"].items() if name in keys}
        return Region(list(masks), controls, masks)
    donors, amount = [keys[name] for name in edit["images"] if name in keys], edit["amounts"][0]
    if edit["change"] in _PROCESSES:
        return Processing(donors, controls, _PROCESSES[edit["change"]], amount)
    if edit["change"] == "saturation" and amount < 1:
        return Processing(donors, controls, "lack of colour", 1 - amount)
    return Palette(donors, controls)


def cue_of(finding: Finding, audited: AuditedSet) -> Cue:
    """One of format version 1 knows no digests, so it has to pass the trial on these photos."""
    if "aspect" in finding.edit:
        return read_cue(finding.edit)
    index = audited.class_names.index(finding.class_name)
    cue = _from_version_1(finding.edit, audited, audited.controls(index))
    recipients = audited.outsiders(index)[: 12 * ROUND]
    if cue.donors and recipients:
        tried = audited.trial(index, cue, recipients).run(cue, recipients, [], among=1)
        if tried.strength >= 1:
            return cue
    raise ValueError(
        f"This audit is from an earlier release, and on the present photos {finding.label} is not "
        "shown to change the model's answers. Run coe audit again."
    )
