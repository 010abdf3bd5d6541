"""Opens a work folder, and reads and stores its settings and its own fit, audit and atlas."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bridge.assumptions import assume
from bridge.photos.batches import check_batch_size
from bridge.photos.depth import check_levels
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from ..workdir.cache import Cache
from ..workdir.formats import DamagedFileError
from ..workdir.hashing import digest
from ..workdir.names import ATLAS_FILE, AUDIT_FILE, RECEIPT_FILE, SETTINGS_FILE
from ..workdir.remembering import load_remembered, save_remembered
from ..workdir.settings import ModelSettings, Remembered
from ..workdir.staleness import ATLAS, AUDIT, FIT, Digests, changed_inputs, settings_digests
from . import upgrade
from .arguments import ModelArguments
from .audit.findings import Audit, Finding
from .chain.atlas import Atlas
from .chain.stored import StoredAtlas, store_atlas
from .concepts.fitting import stored_fit
from .concepts.named import ConceptFit
from .hosts import turn_in
from .intake.intake import Intake
from .model import ModelLoader, OpenModel
from .requests import Request


def _claims(suspects: list[Finding]) -> list[tuple[str, str]]:
    """Lists each suspect's class and description, which are what explanations repeat of it."""
    return sorted({(suspect.class_name, suspect.described) for suspect in suspects})


class WorkFolder:
    """A work folder, for the model that a `Run` was given.

    Args:
        on_change: Is called with its path whenever a result is stored or falls out of date.
    """

    def __init__(
        self,
        workdir: PathLike,
        given: ModelArguments | None = None,
        on_change: Callable[[Path], None] = lambda _: None,
    ):
        # JAX would otherwise take three quarters of a GPU that it shares with torch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.path = Path(absolute(workdir))
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"The work folder {workdir} is a file.")
        self.given = given = given or ModelArguments()
        check_batch_size(given.batch_size)
        check_levels(given.levels)
        self.cache = Cache(self.path)
        self.owner, self._on_change = self.cache.owner, on_change
        self.loader = ModelLoader(
            self.cache, given.model, given.preprocess_function, given.batch_size
        )
        self._first_release: upgrade.FirstRelease | None = None
        self.remembered()  # a damaged or a later run.json stops the work at once

    def remembered(self) -> Remembered:
        """Reads what the folder remembers now. Another run may have changed that."""
        try:
            remembered, version = load_remembered(self.path)
        except DamagedFileError as error:
            if self.given.model is None:
                raise DamagedFileError(
                    f"{error} Give the model, photos and concepts again (--model and so on), or "
                    "delete that file. Results and the cache are kept either way."
                ) from error
            self.owner.set_aside(SETTINGS_FILE, error)
            return Remembered()
        if version > 1:
            return remembered
        if self._first_release is None:
            self._first_release = upgrade.first_release(self.loader, remembered)
        return self._first_release.remembered

    def open_model(self, settings: ModelSettings) -> OpenModel:
        """Opens a model lazily, and tells it the remembered folders in which to look for photos."""
        remembered = self.remembered()
        known_photos = {remembered.images, remembered.probe_images}
        return OpenModel.open(self.loader, settings, sorted(filter(None, known_photos)))

    def _store(self, settings: Remembered | None, digests: Mapping[str, str]) -> bool:
        """Writes `run.json`, and says whether the digest of a known input has changed.

        The new digests are laid over the stored ones, which other runs may have added to. With
        `settings` of `None`, the stored settings stay.
        """
        with self.owner.alone():
            before = self.remembered()
            latest = {**before.digests, **digests}
            after = (settings or before).replace(
                digests=latest, earlier_digests=before.earlier_digests
            )
            save_remembered(self.owner, after)
        return any(latest[name] != then for name, then in before.digests.items())

    def record(self, digests: Mapping[str, str]) -> None:
        """Stores the present digests of some inputs, and leaves the settings as they are."""
        if digests and self._store(None, digests):
            self.changed()

    def remember(
        self, settings: Remembered, model: OpenModel | None = None, digests: Digests | None = None
    ) -> None:
        """Stores settings that have proved usable, and the digests of the inputs that were read.

        Args:
            model: The model as it was read, if the command had a use for one.
        """
        if model is not None:
            settings = settings.with_model(model.to_remember)
        before = self.remembered()
        is_new = settings.replace(digests=before.digests) != before
        # A shard works beside other runs, but must not change the settings under them.
        with turn_in(self.path) if is_new else contextlib.nullcontext():
            has_changed = self._store(settings, settings_digests(settings) | (digests or {}))
        if has_changed:
            self.changed()

    def accept(self, request: Request, intake: Intake, digests: Digests | None = None) -> None:
        """Remembers a request whose photos have been read, and stores their receipt."""
        after = request.memory.after
        self.remember(after, intake.model, intake.digests | (digests or {}))
        # The receipt of an atlas's own probes does not replace that of the folder's photos.
        if intake.receipt and after.images in (None, intake.dataset.source):
            made_from = intake.model.classifier.origin | intake.provenance(request)
            self.owner.update_json(RECEIPT_FILE, intake.receipt.to_json(made_from))

    def changed(self) -> None:
        """Calls `on_change`, so that the pages are brought up to date with the results."""
        self._on_change(self.path)

    def changed_inputs(self, made_from: Mapping[str, Any]) -> list[str]:
        """Lists the inputs that have changed since one of the folder's results was made."""
        return changed_inputs(made_from, self.remembered())

    def stored_fit(self) -> ConceptFit | None:
        """Reads the folder's fit, if any, and mends class names that version 1 got wrong."""
        fit, corrected = stored_fit(self.path), self._first_release and self._first_release.fit
        if fit and corrected and fit.settings["key"] == corrected.settings["key"]:
            return corrected
        return fit

    def replacing_fit(self, key: str) -> None:
        """Marks what was built on the stored fit as out of date, by recording the new fit's key.

        Call it before the new fit takes its place.
        """
        self._store(None, {FIT: key})

    def stored_audit(self) -> Audit | None:
        """Reads the folder's audit, or returns `None` if it has none."""
        path = self.path / AUDIT_FILE
        return Audit.load(path) if path.exists() else None

    def current_audit(self, fingerprint: str) -> Audit | None:
        """Reads the folder's audit, unless it is damaged, out of date or of another model."""
        try:
            audit = self.stored_audit()
        except DamagedFileError as error:
            assume(f"{AUDIT_FILE} is damaged, so its findings are left out.", error)
            return None
        if audit is None or audit.made_from["fingerprint"] != fingerprint:
            return None
        return None if self.changed_inputs(audit.made_from) else audit

    def suspects(self, fingerprint: str) -> list[Finding]:
        """Lists the suspects of the `current_audit` that the model was shown to rely on."""
        audit = self.current_audit(fingerprint)
        return [suspect for suspect in audit.suspects if suspect.followed] if audit else []

    def store_audit(self, audit: Audit) -> None:
        """Writes the folder's audit. If its suspects have changed, what used them becomes stale."""
        try:
            earlier = self.stored_audit()
        except DamagedFileError:
            earlier = None
        claims = _claims(audit.suspects)
        if earlier is not None and _claims(earlier.suspects) != claims:
            self._store(None, {AUDIT: digest(claims)})
        self.owner.update_json(AUDIT_FILE, audit.to_json())
        self.changed()

    def stored_atlas(self) -> StoredAtlas | None:
        """Reads the folder's atlas. A damaged one is set aside, to be built again."""
        path = self.path / ATLAS_FILE
        try:
            return StoredAtlas.load(path) if path.exists() else None
        except DamagedFileError as error:
            self.owner.set_aside(ATLAS_FILE, error)
            return None

    def store_atlas(self, atlas: Atlas) -> None:
        """Writes the folder's atlas. If its patches have changed, what used them becomes stale."""
        earlier, new = self.stored_atlas(), atlas.stored()
        if earlier is not None and earlier.index.content != new.index.content:
            logger.info("This replaces the work folder's earlier atlas.")
            self._store(None, {ATLAS: new.index.content})
        store_atlas(self.owner, new, earlier, atlas.patch_source())
        self.changed()
