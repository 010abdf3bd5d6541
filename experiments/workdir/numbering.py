"""Numbers the channels of several layers, as stored results address them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bridge.protocols import Layer


class Unit(NamedTuple):
    """One channel of one layer."""

    layer: str
    channel: int


class Numbering:
    """A running number for the channels of all layers, from the first layer to the last."""

    def __init__(self, layers: Sequence[Layer]):
        self.layers = list(layers)
        self._starts = [0, *itertools.accumulate(layer.channels for layer in layers)]

    def __len__(self) -> int:
        return self._starts[-1]

    def span(self, index: int) -> slice:
        """Returns the running numbers of the channels of the layer at a position."""
        return slice(self._starts[index], self._starts[index + 1])

    @property
    def spans(self) -> list[slice]:
        """Lists the `span` of every layer."""
        return [self.span(index) for index in range(len(self.layers))]

    def locate(self, number: int) -> tuple[int, int]:
        """Converts a running number to its layer's position and the channel within that layer."""
        index = bisect.bisect_right(self._starts, number) - 1
        return index, number - self._starts[index]

    def unit(self, number: int) -> Unit:
        """Converts a running number to its layer's name and the channel within that layer."""
        index, channel = self.locate(number)
        return Unit(self.layers[index].name, channel)

    def number(self, layer: str, channel: int) -> int:
        """Returns the running number of a layer's channel, and raises if there is no such one."""
        names = [known.name for known in self.layers]
        if layer not in names:
            raise ValueError(f"The atlas has the layers {', '.join(names)}, not {layer!r}.")
        index = names.index(layer)
        if not 0 <= channel < self.layers[index].channels:
            raise ValueError(f"{layer} has {self.layers[index].channels} channels, not {channel}.")
        return self._starts[index] + channel
