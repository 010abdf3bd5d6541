"""Matches a model's tensor names with a file's, by the shape of their trees of dotted names."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# Nested by the parts of dotted names. Where a name ends, the key `_END` holds the whole name.
_Tree = dict[str, Any]
_END = "."


class Copy(NamedTuple):
    """A place in the file that has some of the model's names."""

    root: str  # dotted; empty for the top of the file
    names: dict[str, str]  # from the model's name for a tensor to the file's

    def holds(self, name: str) -> bool:
        """Says whether a name in the file lies under this copy's root."""
        return not self.root or name.startswith(f"{self.root}.")


def _tree(names: Iterable[str]) -> _Tree:
    """Nests dotted names into a tree, with one level for each part of a name."""
    root: _Tree = {}
    for name in names:
        node = root
        for part in name.split("."):
            node = node.setdefault(part, {})
        node[_END] = name
    return root


def _wrappers(node: _Tree, other: _Tree) -> list[_Tree]:
    """Returns the children of `node` that `other` lacks, which may be wrappers such as `module`.

    A numbered child is never a wrapper: it stands in a sequence, whose other layers may have no
    weights.
    """
    return [node[p] for p in node if p != _END and p not in other and not p.isdecimal()]


def _paired(ours: _Tree, theirs: _Tree, through_theirs: bool = True) -> dict[str, str]:
    """Maps as many of the model's names as possible to the file's.

    It skips wrappers on either side. Without `through_theirs`, it skips none at the top of the
    file's tree.
    """
    direct: dict[str, str] = {}
    for part in (part for part in ours if part in theirs):
        direct |= {ours[part]: theirs[part]} if part == _END else _paired(ours[part], theirs[part])
    options = [direct]
    if through_theirs:
        options += [_paired(ours, inner) for inner in _wrappers(theirs, ours)]
    if len(ours) == 1:
        options += [_paired(inner, theirs, through_theirs) for inner in _wrappers(ours, theirs)]
    return max(options, key=len)


def _nodes(node: _Tree, path: tuple[str, ...] = ()) -> Iterator[tuple[str, _Tree]]:
    """Yields every node of a tree, with its dotted path."""
    yield ".".join(path), node
    for part, child in node.items():
        if part != _END:
            yield from _nodes(child, (*path, part))


def find_copies(expected: Iterable[str], stored: Iterable[str]) -> list[Copy]:
    """Finds the places in a file that have the model's names, those with the most names first.

    No two of them share a tensor.
    """
    ours = _tree(expected)
    candidates = [Copy(root, _paired(ours, node, False)) for root, node in _nodes(_tree(stored))]
    copies, taken = [], set[str]()
    for copy in sorted(candidates, key=lambda copy: -len(copy.names)):
        if copy.names and taken.isdisjoint(copy.names.values()):
            copies.append(copy)
            taken.update(copy.names.values())
    return copies
