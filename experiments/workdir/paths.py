"""Shortens users' paths for pages, and keeps them valid when a work folder is moved or copied."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# A path that does not start from the current folder: alone, after "hf:", or one of a list.
_PATH = re.compile(r"(?:^|(?<=:)|(?<=, ))(?:~|\.\.|[A-Z]:)?[/\\](?:(?!, [\w:-]*[/\\]).)*")


def without_folders(text: object, parts: int = 1) -> str:
    """Cuts a path, or each of a list of paths, down to its last parts."""

    def tail(path: re.Match) -> str:
        return "/".join(re.findall(r"[^/\\]+", path[0])[-parts:])

    return _PATH.sub(tail, str(text))


def told_apart(texts: Sequence[str]) -> list[str]:
    """Shortens paths to the fewest last parts that keep different paths different."""
    for parts in range(1, max(map(len, texts), default=0) + 2):
        short = [without_folders(text, parts) for text in texts]
        if len(set(short)) == len(set(texts)):
            break
    return short


def from_workdir(path: str, workdir: Path) -> str:
    """Makes a path relative to a work folder, unless they share no folder but the root.

    A relative one starts with a dot, so that it cannot be taken for a name on a hub.
    """
    if Path(path).parts[:2] != workdir.parts[:2]:
        return path
    relative = Path(os.path.relpath(path, workdir)).as_posix()
    return relative if relative.split("/")[0] in (".", "..") else f"./{relative}"


def _steps_up(path: str, workdir: Path) -> int:
    """Counts the folders above a work folder that one must climb to reach a path."""
    return Path(os.path.relpath(path, workdir)).parts.count("..")


def relocated(paths: Iterable[str], before: Path, now: Path) -> dict[str, str]:
    """Maps absolute paths to where they lie after their work folder was moved or copied.

    The project is the outermost folder that has come along, which shows in a path that exists at
    the same place beside the new work folder. Every path within the project follows, even one that
    is missing there: a copy must never fall back on the original's checkpoint. Other paths stay.
    """
    moved = {
        path: os.path.normpath(now / from_workdir(path, before))  # an absolute one stays
        for path in paths
    }
    came_along = [path for path, new in moved.items() if new != path and os.path.exists(new)]
    project = max((_steps_up(path, before) for path in came_along), default=0)
    return {
        path: new if new != path and _steps_up(path, before) <= project else path
        for path, new in moved.items()
    }
