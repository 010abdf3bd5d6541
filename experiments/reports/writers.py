"""Provides the public functions that write a result's page.

A work folder's pages follow its stored results by themselves. These functions also serve another
folder, which then stores the result; and a result that is not the folder's own, which is shown
until the site is next drawn.
"""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from coe_jax.files import PathLike

from ..pipelines.audit.findings import Audit
from ..pipelines.chain.atlas import Atlas
from ..pipelines.chain.stored import store_atlas
from ..pipelines.concepts.fitting import store_fit
from ..pipelines.concepts.named import ConceptFit, file_content
from ..pipelines.explanation import Explanation
from ..workdir.formats import json_bytes
from ..workdir.hashing import digest
from ..workdir.names import ATLAS_FILE, AUDIT_FILE, MODEL_FILE
from ..workdir.owner import Owner
from . import atlas as atlas_page
from . import audit as audit_page
from . import explanations as explanation_pages
from . import fit as fit_pages
from .explained_pictures import ExplainedPictures
from .site import update_site
from .stored import StoredResults, judged, read_results


def _opened(folder: PathLike) -> tuple[Owner, StoredResults]:
    """Returns a folder's owner and stored results, and raises if a user's file is in the way."""
    owner = Owner(folder)
    owner.check()
    return owner, read_results(owner)


def _unless_stored(
    field: str, name: str, value: Any, content: bytes, results: StoredResults
) -> dict[str, Any]:
    """Returns the keyword that makes `update_site` show a result, or none if it is stored there."""
    shown, stored = judged(name, value, content, results.remembered), getattr(results, field)
    return {} if stored and stored.content == shown.content else {field: shown}


def write_audit(audit: Audit, folder: PathLike) -> Path:
    """Writes `audit.html`, one file that holds its pictures, and returns its path.

    Like the other writers, it also brings the folder's `index.html` and its site up to date.

    Args:
        audit: What `Run.audit` returned.
        folder: The work folder.
    """
    (owner, results), content = _opened(folder), json_bytes(audit.to_json())
    if not owner.wrote(AUDIT_FILE):
        owner.write(AUDIT_FILE, content)
    update_site(folder, **_unless_stored("audit", AUDIT_FILE, audit, content, results))
    return owner.root / audit_page.PAGE


def write_report(fit: ConceptFit, folder: PathLike) -> Path:
    """Writes `report.html`, with pages for its classes and concepts, and returns its path.

    Args:
        fit: What `Run.fit` returned.
        folder: Usually the work folder. Any other gets the fit's files too.
    """
    if not fit.metrics:
        raise ValueError("This fit has been edited since it was measured, so it has no report.")
    owner, results = _opened(folder)
    if not owner.wrote(MODEL_FILE):
        store_fit(owner.root, fit)
    update_site(folder, **_unless_stored("fit", MODEL_FILE, fit, file_content(fit), results))
    return owner.root / fit_pages.PAGE


def write_atlas(atlas: Atlas, folder: PathLike) -> Path:
    """Writes `atlas.html` into `folder`, with its pictures in `site/`, and returns its path.

    Args:
        atlas: What `Run.atlas` returned.
        folder: Usually the work folder. Any other gets `atlas.json` too.
    """
    (owner, results), now = _opened(folder), atlas.stored()
    earlier = results.atlas.value if results.atlas else None
    if earlier is None or earlier.index.content == now.index.content:
        store_atlas(owner, now, earlier, atlas.patch_source())
        update_site(folder)
    else:
        shown = judged(ATLAS_FILE, now, json_bytes(now.to_json()), results.remembered)
        update_site(folder, atlas=shown, patches=atlas.patch_source().gather())
    return owner.root / atlas_page.PAGE


def _file_stem(explanation: Explanation) -> str:
    """Names an explanation's files: safe on every file system, and different for each photo."""
    name = re.sub(r"[^\w-]+", "_", PurePosixPath(explanation.image).stem)[:50].strip("_-")
    return f"{name or 'image'}-{digest(explanation.image, explanation.key)[:8]}"


def write_explanations(explanations: Sequence[Explanation], folder: PathLike) -> Path:
    """Stores explanations in `folder/explanations`. Returns the page, or for several a list.

    Args:
        explanations: What `Run.explain` or `Run.explain_all` returned.
        folder: Usually the work folder.
    """
    owner = Owner(folder)
    owner.check()
    with owner.alone():  # or another writer would take the pictures for leftovers
        for explanation in explanations:
            name = f"explanations/{_file_stem(explanation)}.json"
            ExplainedPictures.of(explanation).store(owner, name)
            owner.write_json(name, explanation.to_json())
        update_site(folder)
    if len(explanations) == 1:
        return owner.root / "explanations" / f"{_file_stem(explanations[0])}.html"
    return owner.root / explanation_pages.LIST
