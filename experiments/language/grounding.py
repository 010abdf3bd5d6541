"""Checking a narrative against its circuit."""

import re
from collections.abc import Iterable, Sequence

from .atoms import normalize_atom
from .facts import Facts, Node

_NUMBER = r"(?<![\w.])\d+(?:\.\d+)?"
_WHOLE = r"[#]?\d+(?!\d|\.\d)"
_TOKEN = re.compile(
    rf"""(?P<quote>"[^"]*"|“[^”]*”|(?<!\w)['‘][^'‘’"]+['’](?!\w))
      |(?P<channels>\b(?:channel|unit|neuron|filter)s?\s*{_WHOLE}
          (?:(?:\s*\([\d.]+\))?\s*(?:,\s*and|,|and|or|&)\s*{_WHOLE})*)
      |(?P<layer>\ue000\d+\ue001|\b(?:layer|stage|block)\s*\d+)
      |(?P<number>{_NUMBER}%?)
      |(?P<stop>[.!?](?=\s|$))""",
    re.VERBOSE | re.IGNORECASE,
)


def _matches(written: str, values: Iterable[float]) -> bool:
    """Whether a number is one of the values, to the digits that it was written with."""
    digits, scale = written.rstrip("%"), 100 if written.endswith("%") else 1
    places = len(digits.partition(".")[2]) or (0 if scale == 100 else 2)
    # The narrator sees weights rounded to two places already.
    slack = 0.5 * 10**-places + 0.005 * scale * (places < 2) + 1e-9
    return any(abs(abs(value) * scale - float(digits)) <= slack for value in values)


class _Reader:
    """Walks through a narrative, keeping track of the layer and the channels under discussion."""

    def __init__(self, facts: Facts, layers: Sequence[str]):
        self._facts, self._layers = facts, layers
        self._layer: str | None = None
        self._cited: list[Node] = []
        self._named: dict[Node, bool] = {}  # for each cited node: was its atom given?
        self.objections: list[str] = []

    def layer(self, token: str) -> None:
        number = int(re.sub(r"\D", "", token))
        index = number if token.startswith("\ue000") else number - 1
        if 0 <= index < len(self._layers):
            self._layer = self._layers[index]
        else:
            self.objections.append(f"There is no {token} in the circuit.")

    def channels(self, token: str) -> None:
        self._cited = []
        for weight, number in re.findall(r"\(([\d.]+)\)|(\d+)", token):
            if weight:
                self.number(weight, self._cited[-1:])
                continue
            found = [
                node
                for node in self._facts.nodes
                if node.channel == int(number) and self._layer in (None, node.layer)
            ]
            if not found:
                where = f" of {self._layer}" if self._layer else ""
                self.objections.append(f"Channel {number}{where} is not in the circuit.")
            self._cited += found
        for node in self._cited:
            self._named.setdefault(node, node.atom is None)

    def quote(self, token: str) -> None:
        text = normalize_atom(token[1:-1])
        own = [node for node in self._cited if node.atom == text]
        self._named |= dict.fromkeys(own, True)
        names = self._facts.prediction, self._facts.label, self._facts.caption
        if own or not text or text in [normalize_atom(name or "") for name in names]:
            return
        if text not in [node.atom for node in self._facts.nodes]:
            self.objections.append(f'"{text}" is not an atom of the circuit.')
        elif self._cited and not any(self._named[node] for node in self._cited):
            self.objections.append(f'"{text}" is not the atom of channel {self._cited[0].channel}.')

    def number(self, token: str, nodes: Sequence[Node] | None = None) -> None:
        nodes = nodes or self._cited
        known = [node.weight for node in nodes or self._facts.nodes]
        if not nodes:
            known += [len(self._facts.nodes), len(self._layers)]
        if not _matches(token, known):
            self.objections.append(
                f"The number {token} is not a weight of the channels it follows."
            )

    def stop(self, _: str) -> None:
        self._cited = []

    def finish(self) -> list[str]:
        if self._facts.nodes and not self._named:
            self.objections.append("No channel of the circuit is cited.")
        self.objections += [
            f'Channel {node.channel} of {node.layer} is cited without its atom, "{node.atom}".'
            for node, named in self._named.items()
            if not named
        ]
        return list(dict.fromkeys(self.objections))


def objections(narrative: str, facts: Facts, layers: Sequence[str]) -> list[str]:
    """Each channel, layer, quoted atom or numeral in the text that the facts do not back.

    Claims in plain words, such as why an atom matters, are not checked.
    """
    text = narrative
    # Names may hold digits, dots and quotes of their own.
    given = filter(None, (facts.label, facts.prediction, facts.caption))
    for name in sorted(given, key=len, reverse=True):
        if re.search(r"""[\d."'“”]""", name) and not name.isdigit():
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", text, flags=re.IGNORECASE)
    marks = {name: f"\ue000{index}\ue001" for index, name in enumerate(layers)}
    names = "|".join(map(re.escape, sorted(layers, key=len, reverse=True)))
    # A layer of an nn.Sequential is named by a bare number, and only counts after "in" or "of".
    text = re.sub(
        rf"""(?<![\w."])(?:(?!\d)|(?<=\b[Ii]n )|(?<=\bof ))({names})(?![\w"]|\.\w)""",
        lambda match: marks[match[1]],
        text,
    )
    # "channel 5 of layer2" names the layer second; the reader needs it first.
    text = re.sub(
        r"(?i)(\bchannels? [\d ,]+(?:and \d+ )?)(?:of|in) (?:the )?(\ue000\d+\ue001|layer \d+)",
        r"\2 \1",
        text,
    )
    reader = _Reader(facts, layers)
    for match in _TOKEN.finditer(text):
        getattr(reader, match.lastgroup or "")(match[0])
    return reader.finish()
