"""Which files our pages lead to."""

import html
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from urllib.parse import unquote

from ..workdir.owner import Owner

# Users' text is escaped wherever it stands, so it matches none of these.
_LINK = re.compile(r'''(<(?:a|img|script)\b[^<>]*?) (?:href|src)="(?!data:|#)([^"]+)"''')
_PATCH_FOLDER = re.compile(r'"folder":"(site/patches-[0-9a-f]+)"')
_PATCH_PICTURE = re.compile(r'\["(site/pictures/[^"]+)"')


def _target(page: str, link: re.Match) -> str:
    address = unquote(html.unescape(link[2]).partition("#")[0])
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), address))


def _linked(owner: Owner, name: str, content: bytes) -> list[str]:
    if not name.endswith((".html", ".js")):
        return []
    text = content.decode(errors="replace")
    if name.endswith(".js"):
        return _PATCH_PICTURE.findall(text) if name.startswith("site/patches-") else []
    scripts = [one for folder in _PATCH_FOLDER.findall(text) for one in owner.files(f"{folder}/*")]
    return [_target(name, link) for link in _LINK.finditer(text)] + scripts


def reachable(owner: Owner, read: Callable[[str], bytes | None]) -> Iterator[tuple[str, bytes]]:
    """Every file that the overview leads to, however indirectly. `read` may leave one out."""
    waiting, seen = ["index.html"], {"index.html"}
    while waiting:
        name = waiting.pop()
        if (content := read(name)) is not None:
            yield name, content
            new = sorted(set(_linked(owner, name, content)) - seen)
            seen.update(new)
            waiting += new


def without_dead_links(name: str, page: str, present: Collection[str]) -> str:
    """A link to a file that is not there becomes plain text."""
    return _LINK.sub(lambda link: link[0] if _target(name, link) in present else link[1], page)
