"""Does every write and delete in a work or output folder, and never touches a user's file.

We replace and delete only what we wrote, which a ledger records.

The ledger is a folder of empty files: one for each name that we have written under, and one
for each content that we gave it. Both are made before the file takes its place. So a kill leaves
nothing unaccounted for, and any number of jobs write at once without a lock.
"""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from bridge.progress import logger
from coe_jax.files import PathLike, ReadOnlyError, absolute, atomic_write, writable

from . import adoption
from .formats import json_bytes
from .names import CACHED, KINDS, cached_files, is_listed, is_our_page, kind_of, names_matching

LEDGER = "coe-ledger/v1"
_SHOWN = 12  # the most files that an error message names
_POLL_SECONDS = 0.2
# Splits the path of one of our pictures into its work folder and its name within that.
_OUR_PICTURE = re.compile(
    r"(.*)/((?:site/pictures|photos|counter-examples|evaluation/[a-z]+"
    r"|cache/v\d+/(?:views|edits)-\w+)/[^/]+)",
    re.DOTALL,
)


class ForeignFileError(FileExistsError):
    """Raised when a user's file has a name that we would write under."""

    def __init__(self, root: Path, names: list[str]):
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        super().__init__(
            f"{root} holds {', '.join(names[:_SHOWN])}{more}, which coe-jax did not write, under "
            "names that it uses. They are untouched. Give a folder of its own (--workdir), or "
            "move them."
        )


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _content(path: Path) -> bytes | None:
    """Reads a file's bytes, or returns `None` if there is no such file."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


class Owner:
    """The one writer of a folder, which records in a ledger which files there are ours.

    A file is identified by its `name`: its path within the folder, with forward slashes.
    """

    def __init__(self, root: PathLike):
        self.root = Path(absolute(root))
        self._ledger = self.root / LEDGER

    @property
    def _is_claimed(self) -> bool:
        """Says whether the folder has a complete ledger, as it does from our first write on."""
        return (self._ledger / "claimed").exists()

    @property
    def is_work_folder(self) -> bool:
        """Says whether this or an earlier release has worked in the folder."""
        return self._is_claimed or adoption.was_work_folder(self.root)

    def _entry(self, name: str, content: bytes | None = None) -> Path:
        """Returns the path of the ledger's entry for a name, or for one content of that name."""
        entry = _hash(os.fsencode(name))
        return self._ledger / (entry if content is None else f"{entry}-{_hash(content)}")

    def _enter(self, entry: Path) -> None:
        """Creates a ledger entry, which is an empty file, unless it exists."""
        if not entry.exists():
            with writable(self.root):
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.open("wb").close()

    def wrote(self, name: str) -> bool:
        """Says whether a file is ours, though a person may have edited it since.

        It is if the ledger has its name. A page that has lost our mark is another page.
        """
        if CACHED.fullmatch(name):
            return self.is_work_folder
        path = self.root / name
        if not path.is_file():
            return False
        if self._entry(name).exists():
            return path.suffix != ".html" or is_our_page(path)
        return not self._is_claimed and is_listed(name) and adoption.is_ours(self.root, name)

    def files(self, pattern: str) -> list[str]:
        """Lists those of our files that match a glob."""
        return [name for name in names_matching(self.root, pattern) if self.wrote(name)]

    def _foreign_cache(self) -> list[str]:
        """Lists the first file that is named like our cache's, if this is no work folder."""
        if self._is_claimed:
            return []
        first = list(itertools.islice(cached_files(self.root), 1))
        # Asked after looking, since another job claims the folder before it caches anything.
        if not first or self.is_work_folder:
            return []
        return [first[0].relative_to(self.root).as_posix()]

    def _in_the_way(self) -> list[str]:
        """Lists the files that lie where we would have to make a folder."""
        patterns = ["cache/v1/*", *(kind.pattern for kind in KINDS if kind.reserved)]
        folders = {folder.as_posix() for glob in patterns for folder in Path(glob).parents[:-1]}
        return sorted(name for name in folders if (self.root / name).is_file())

    def check(self, *names: str) -> None:
        """Raises if a user's file has one of these names; by default, any name that we reserve."""
        foreign = []
        if not names:
            reserved = [kind.pattern for kind in KINDS if kind.reserved]
            names = tuple(name for glob in reserved for name in names_matching(self.root, glob))
            foreign = self._foreign_cache() + self._in_the_way()
        # A file's existence is tested last, since another job may just have removed it.
        foreign += [n for n in names if not self.wrote(n) and os.path.lexists(self.root / n)]
        if foreign:
            raise ForeignFileError(self.root, foreign)

    def _claim(self) -> None:
        """Starts the ledger if there is none, and enters the files that earlier releases wrote."""
        if self._is_claimed:
            return
        if foreign := self._foreign_cache():
            raise ForeignFileError(self.root, foreign)
        for name in [name for kind in KINDS for name in self.files(kind.pattern)]:
            self._enter(self._entry(name))
            if adoption.may_be_replaced(self.root, name):
                self._enter(self._entry(name, _content(self.root / name)))
        self._enter(self._ledger / "claimed")

    def _keep_copy(self, wanted: Path, content: bytes) -> Path:
        """Writes a backup copy, and returns its path.

        It takes the wanted name or, if a file of that name holds something else, the same name with
        a number.
        """
        for number in itertools.count(1):
            path = wanted if number == 1 else wanted.with_stem(f"{wanted.stem}-{number}")
            if _content(path) == content:
                break
            with contextlib.suppress(FileExistsError), new_file(path) as file:
                file.write(content)
                break
        return path

    def _is_unedited(self, name: str) -> tuple[bool, bytes | None]:
        """Returns whether the ledger has a file's present content, and that content."""
        while (content := _content(self.root / name)) is not None:
            if self._entry(name, content).exists():
                return True, content
            if _content(self.root / name) == content:  # or else another job has just replaced it
                break
        return False, content

    def _vacate(self, name: str, keep: bool = False) -> bytes | None:
        """Prepares for a file to be replaced or deleted, and returns its content.

        A user's file raises. One of ours is copied to `earlier/` if it was edited, if its kind is
        precious, or if `keep` is set.
        """
        is_unedited, content = self._is_unedited(name)
        if not is_unedited:
            self.check(name)
        if content is not None and (keep or not is_unedited or kind_of(name).precious):
            path = self.root / name
            kept = self._keep_copy(path.parent / "earlier" / path.name, content)
            logger.info("The earlier %s is kept as %s.", name, kept)
        return content

    def write(self, name: str, content: bytes, keep: bool = False) -> Path:
        """Writes one of our files atomically, and returns its path.

        A file that has this content already is left alone, so that a repeat needs no right to
        write. With `keep`, the file that it replaces is copied even if nobody has edited it.
        """
        path = self.root / name
        if _content(path) == content:
            return path
        self._claim()
        earlier = None
        if not CACHED.fullmatch(name):
            kind_of(name)
            earlier = self._vacate(name, keep)
            self._enter(self._entry(name))
            self._enter(self._entry(name, content))
        with atomic_write(path) as file:
            file.write(content)
        if earlier not in (None, content):
            self._entry(name, earlier).unlink(missing_ok=True)
        return path

    def write_json(self, name: str, value: Any) -> Path:
        return self.write(name, json_bytes(value))

    def update_json(self, name: str, value: Any, keep: bool = False) -> None:
        """Writes a JSON file, but only warns if the folder is read-only.

        Use it for a file that the work at hand can do without.
        """
        try:
            self.write(name, json_bytes(value), keep)
        except ReadOnlyError:
            logger.warning("%s is not updated, because its folder is read-only.", self.root / name)

    def _unlink(self, name: str, content: bytes | None) -> None:
        """Deletes a file and its ledger entries, and a hash-named folder that this leaves empty."""
        path = self.root / name
        with writable(path):
            path.unlink(missing_ok=True)
        self._entry(name, content).unlink(missing_ok=True)
        self._entry(name).unlink(missing_ok=True)
        if re.search(r"-[0-9a-f]{8,}$", path.parent.name):  # a folder for just these files
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def remove(self, name: str, keep: bool = False) -> None:
        """Deletes one of our files. With `keep`, it is copied even if nobody has edited it."""
        if os.path.lexists(self.root / name):
            self._claim()
            self._unlink(name, None if CACHED.fullmatch(name) else self._vacate(name, keep))

    def set_aside(self, name: str, cause: BaseException) -> None:
        """Renames a damaged file to NAME.damaged, so that a new one can take its place."""
        self._claim()
        self.check(name)
        content = (self.root / name).read_bytes()
        kept = self._keep_copy(self.root / f"{name}.damaged", content)
        self._unlink(name, content)
        logger.warning("%s It is kept as %s, and made afresh.", cause, kept.name)

    def _locked(self, name: str, blocking: bool = True) -> filelock.AcquireReturnProxy:
        """Takes one of the ledger's locks, which a thread may take again while it holds it."""
        lock = filelock.FileLock(self._ledger / name, is_singleton=True)
        try:
            return lock.acquire(blocking=blocking)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise OSError(
                f"The file system of {self.root} has no locks, so runs could not take turns there. "
                "Give a work folder on a local disk (--workdir), or mount this one with locks."
            ) from error

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Holds the folder's lock for work that only one job may do at a time.

        Clearing up the site is such work. A read-only folder is not locked.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ReadOnlyError), writable(self.root):  # read-only: no lock
                self._claim()
                stack.enter_context(self._locked("lock"))
            yield

    def _remove_unused_folders(self, folders: list[Path]) -> None:
        """Removes the folders that were made for the run lock, if the command wrote nothing."""
        if folders and not self._is_claimed:
            with contextlib.suppress(OSError):
                (self._ledger / "run-lock").unlink(missing_ok=True)
                for folder in folders:
                    folder.rmdir()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Holds the folder's run lock for a whole command, waiting for any other run to finish.

        The settings and the results are then always those of one run.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(ReadOnlyError), writable(self.root):
                made = [p for p in (self._ledger, *self._ledger.parents) if not p.exists()]
                self._ledger.mkdir(parents=True, exist_ok=True)
                stack.callback(self._remove_unused_folders, made)
                try:
                    stack.enter_context(self._locked("run-lock", blocking=False))
                except filelock.Timeout:
                    logger.warning("Waiting for another run in %s to finish.", self.root)
                    stack.enter_context(self._locked("run-lock"))
            yield

    @contextlib.contextmanager
    def meeting(self, name: str, member: int, members: int) -> Iterator[None]:
        """Waits until all members of a job have arrived, as a barrier made of files.

        Each member removes its file on leaving, so the body must keep any from leaving before all
        have entered.
        """
        self._claim()
        arrival = self._ledger / f"meeting-{name}-{member}"
        self._enter(arrival)
        while len(list(self._ledger.glob(f"meeting-{name}-*"))) < members:
            time.sleep(_POLL_SECONDS)
        yield
        arrival.unlink()


def is_our_picture(path: Path) -> bool:
    """Says whether a picture is the output of some work folder, and so no input photo.

    The demo's photos do not count, since they are there to be read.
    """
    match = _OUR_PICTURE.fullmatch(path.as_posix())
    return bool(match and Owner(match[1] or "/").wrote(match[2]))


def check_new(path: PathLike) -> None:
    """Raises `FileExistsError` if anything exists at a path."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists, and is never overwritten. Give another name.")


@contextlib.contextmanager
def new_file(path: PathLike) -> Iterator[Any]:
    """Opens a new file for atomic writing, and raises rather than overwrite one.

    Use it for a file that belongs to the user from the start, such as a checkpoint. No ledger
    records it.
    """
    check_new(path)
    with atomic_write(path) as file:
        yield file
        check_new(path)
