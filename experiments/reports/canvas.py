"""Collects the pages and pictures of one part of a site in memory, and writes no file."""

import base64
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from markupsafe import Markup

from bridge.photos.decoding import UnreadableImageError, open_photo

from ..workdir.hashing import digest
from .pages import render
from .pictures import published_jpeg, thumbnail
from .stored import Stored

PICTURES = "site/pictures"


def _published_name(*source: Any) -> str:
    """Returns the path in the site of the picture that `source` identifies."""
    return f"{PICTURES}/{digest(*source)}.jpg"


class Canvas:
    """Renders pages that link only to pages which the site has.

    Attributes:
        files: The new files' contents, by name.
        pictures: All pictures that its pages use. Those that the folder lacks are among `files`.
        links: For each page that it would link to, whether the site has it.
    """

    def __init__(self, workdir: Path, site_pages: Collection[str] = ()):
        self.workdir, self._site_pages = workdir, site_pages
        self.files: dict[str, bytes] = {}
        self.pictures: set[str] = set()
        self.links: dict[str, bool] = {}

    def has(self, page: str) -> bool:
        """Says whether the site has a page."""
        self.links[page] = page in self._site_pages
        return self.links[page]

    def markup(self, template: str, root: str, /, *results: Stored[Any], **values: Any) -> Markup:
        """Renders a template. `root` leads from its page to the work folder."""

        def href(address: str) -> Markup:
            """Returns a link's `href` attribute, or nothing if the site lacks that page."""
            has_page = self.has(address.partition("#")[0])
            return Markup(' href="{}{}" data-site').format(root, address) if has_page else Markup()

        notice = next((result.notice for result in results if result.notice), None)
        origins = [result.made_from for result in results]
        return Markup(render(template, root, *origins, href=href, notice=notice, **values))

    def page(self, name: str, template: str, /, *results: Stored[Any], **values: Any) -> None:
        """Adds a page that shows some results, and names their origins at its foot."""
        text = self.markup(template, "../" * name.count("/"), *results, **values)
        self.files[name] = text.encode(errors="replace")

    def _use(self, name: str) -> bool:
        """Says whether the site has a picture already, and if so records it as used."""
        if name in self.pictures or (self.workdir / name).is_file():
            self.pictures.add(name)
        return name in self.pictures

    def _add(self, name: str, content: bytes) -> str:
        """Adds a new picture to the files, and returns its name."""
        self.files[name] = content
        self.pictures.add(name)
        return name

    def picture(self, identity: str, candidates: Iterable[Path]) -> str | None:
        """Puts a picture into the site, which then needs neither the cache nor the photos.

        Args:
            identity: A text that only ever stands for this picture.
            candidates: Files that have it. They are read only if the site lacks it.

        Returns:
            Its path within the work folder, or `None` if it is nowhere to be found.
        """
        if self._use(name := _published_name(identity)):
            return name
        for path in candidates:
            try:
                return self._add(name, published_jpeg(open_photo(path)))
            except UnreadableImageError:  # it has moved since
                continue
        return None

    def view(self, view: str, made_in: str | None = None) -> str | None:
        """Puts a cached picture into the site. `made_in` is a work folder that may also have it."""
        if view.startswith(PICTURES):  # an earlier release has put it there
            return view if self._use(view) else None
        folders = [self.workdir, Path(made_in)] if made_in else [self.workdir]
        return self.picture(view, (folder / view for folder in folders))

    def embedded_view(self, view: str, made_in: str | None, side: int) -> str | None:
        """Gives a cached picture as a data URL, for a page that holds its own pictures."""
        sources = [self.workdir / view, Path(made_in or self.workdir) / view]
        for path in (*sources, self.workdir / _published_name(view)):
            try:
                return thumbnail(open_photo(path), side)
            except UnreadableImageError:
                continue
        return None

    def from_data_url(self, url: str) -> str:
        """Puts an embedded JPEG into the site, and returns its path within the work folder."""
        name = _published_name(url)
        return name if self._use(name) else self._add(name, base64.b64decode(url.partition(",")[2]))
