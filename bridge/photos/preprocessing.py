"""Applies a model's preprocessing, and converts between its inputs and pictures."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from bridge.photos import geometry
from bridge.photos.calling import PhotoFunction
from bridge.photos.charts import STANDARD_SIZE, Size, patterns
from bridge.photos.decoding import MODEL_VIEW
from bridge.photos.geometry import Box, Geometry, Turn, in_pixels
from bridge.photos.scaling import Scaling, learn_scaling

LARGEST_VIEW = 448  # pixels a side, as a view is stored and edited
_COMPARED_SIZE = 16, 16
_RETOUCHED = 4  # levels of 255 by which a view differs from its photo, on average
_SAME_INPUTS = 0.05


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Returns the root mean square of a difference, in standard deviations of `expected`."""
    if found.shape != expected.shape:
        return np.inf
    return float(np.sqrt(np.mean((found - expected) ** 2)) / max(expected.std(), 1e-6))


class Preprocessing:
    """A model's preprocessing function, with what test charts show it to do.

    Inputs are float32, (channels, rows, columns), whichever layout the function gives. A view is
    the upright picture of what the model sees. Where the function scales each colour linearly, a
    view is read from the inputs. Otherwise it is cut from the photo, and goes through the function
    again after an edit.

    Args:
        is_users: Whether the function is the user's, and so may be random or read 16-bit photos.
        photos: A few of the user's photos, on which the function is tried.
        grey: Whether to give it greyscale pictures, even if it takes RGB.
    """

    def __init__(
        self,
        function: Callable[[Image.Image], Any],
        is_users: bool = False,
        photos: Sequence[Image.Image] = (),
        grey: bool = False,
    ):
        self.function = PhotoFunction(function, is_users, photos or patterns()[:1], grey)
        photo = self.function.photo
        self.size = photo.size  # of a photo that it takes
        self._geometries: dict[Size, Geometry | None] = {}
        self._shapes: dict[Size, tuple[int, ...]] = {}
        # The model is examined on two inputs of one shape, which differ even if the photos do not.
        inputs, other = self(photo), self.function(patterns(self.size)[1])
        if other.shape != inputs.shape or not np.isfinite(inputs).all():
            inputs = self.function(patterns(self.size)[0])
        self.sample = np.stack([inputs, other])

    def __call__(self, photo: Image.Image) -> np.ndarray:
        """Turns a photo into the model's inputs.

        A picture that was made from inputs is not cropped a second time.
        """
        return self.inputs_of(photo) if MODEL_VIEW in photo.info else self.function(photo)

    def _of_chart(self, chart: Image.Image) -> np.ndarray:
        """Preprocesses a test chart. A function that fails on it shows nothing, as NaN."""
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            return self.function(chart)
        return np.full_like(self.sample[0], np.nan)

    @functools.cached_property
    def _chart_size(self) -> Size:
        """Gives the size of the charts. What they show should not depend on the photo at hand."""
        takes_any = np.isfinite(self._of_chart(patterns()[0])).all()
        return STANDARD_SIZE if takes_any else self.size

    @property
    def keeps_places(self) -> bool:
        """Says whether the inputs hold a photo's rows and columns, so that places can be shown."""
        return self.geometry(self._chart_size) is not None

    def geometry(self, size: Size) -> Geometry | None:
        """Returns what is kept of a photo of this size, or `None` if that cannot be measured."""
        if size not in self._geometries:
            self._geometries[size] = geometry.measure(self._of_chart, size)
        return self._geometries[size]

    def window(self, size: Size) -> Box:
        """Returns the view's left, top, right and bottom, as shares of a photo of this size."""
        measured = self.geometry(size)
        return measured.window if measured else (0, 0, 1, 1)

    @functools.cached_property
    def turn(self) -> Turn:
        """Gives the way in which the inputs, and so the model's maps, are turned or mirrored."""
        measured = self.geometry(self._chart_size)
        return measured.turn if measured else Turn()

    @functools.cached_property
    def scaling(self) -> Scaling | None:
        """Gives the scaling by which views are read from inputs; `None` if they are cut instead.

        A function may scale plain colours linearly and still retouch a photo, as equalising does.
        Its views are cut from the photo too, if those give the inputs back.
        """
        scaling = learn_scaling(self._of_chart, self._chart_size)
        if scaling is None:
            return None
        pattern = patterns(self._chart_size)[0]
        inputs = self.function(pattern)
        shown, true = self.side_by_side(self._read(inputs, scaling), pattern, scaling)
        if abs(shown - true).mean() < _RETOUCHED:
            return scaling
        is_repeatable = relative_error(self._through(self._cut(pattern)), inputs) < _SAME_INPUTS
        return None if is_repeatable else scaling

    def side_by_side(
        self, view: Image.Image, photo: Image.Image, scaling: Scaling | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns thumbnails of a view without its padding, and of the same part of its photo."""
        window = np.array(self.window(photo.size))
        inside = window.clip(0, 1)
        in_view = (inside - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
        mode = "L" if scaling and scaling.colours is None else "RGB"
        shown, true = (
            picture.convert(mode).crop(in_pixels(box, picture.size)).resize(_COMPARED_SIZE)
            for picture, box in ((view, in_view), (photo, inside))
        )
        return np.asarray(shown, float), np.asarray(true, float)

    def _read(self, inputs: np.ndarray, scaling: Scaling) -> Image.Image:
        """Reads a view from inputs."""
        return Image.fromarray(np.dstack([*self.turn.undone(scaling.pixels(inputs))]))

    def _cut(self, photo: Image.Image) -> Image.Image:
        """Cuts a view from a photo."""
        view = photo.crop(in_pixels(self.window(photo.size), photo.size))
        view.thumbnail((LARGEST_VIEW, LARGEST_VIEW))
        return view

    def _through(self, view: Image.Image) -> np.ndarray:
        """Preprocesses a view, after giving it the margins that the function will crop away."""
        left, top, right, bottom = self.window(view.size)
        size = round(view.width / (right - left)), round(view.height / (bottom - top))
        left, top, right, bottom = in_pixels(self.window(size), size)
        canvas = view.resize(size)
        canvas.paste(view.resize((right - left, bottom - top)), (left, top))
        return self.function(canvas)

    def view(self, inputs: np.ndarray) -> Image.Image:
        """Returns the view that some inputs hold. Raises if their scaling cannot be undone."""
        if self.scaling is None:
            raise ValueError(
                "preprocess does more than scale each colour, so tensors that it has made cannot "
                "be turned back into pictures. Give the photos themselves."
            )
        return self._read(inputs, self.scaling)

    def view_of(self, photo: Image.Image) -> Image.Image:
        """Returns the picture of what the model sees of a photo."""
        return self.view(self(photo)) if self.scaling else self._cut(photo)

    def inputs_of(self, view: Image.Image) -> np.ndarray:
        """Turns a view, which may have been edited, back into inputs."""
        if self.scaling is None:
            return self._through(view)
        if view.size not in self._shapes:  # the inputs' shape may depend on the view's size
            self._shapes[view.size] = self.turn.undone(self.function(view)).shape
        _, height, width = self._shapes[view.size]
        upright = self.scaling.inputs(view.resize((width, height)))
        return np.ascontiguousarray(self.turn.applied(upright))

    def _can_show(self, inputs: np.ndarray, tolerance: float) -> bool:
        """Says whether the inputs' `view` turns back into them.

        `tolerance` is the error allowed, as a share of their largest magnitude.
        """
        if inputs.shape != self.sample.shape[1:]:
            return False
        again = self.inputs_of(self.view(inputs))
        return bool(abs(again - inputs).max() <= tolerance * abs(inputs).max())

    def could_have_made(self, inputs: np.ndarray) -> bool:
        """Says whether these inputs could have come from this preprocessing.

        Every value must be one of the 256 levels that it gives, and more than 16 values must
        differ.
        """
        return bool(self.scaling) and self._can_show(inputs, 1e-5) and len(np.unique(inputs)) > 16

    def picture_of(self, inputs: np.ndarray) -> Image.Image:
        """Turns a user's normalised inputs into a picture that preprocesses back into them."""
        if not self._can_show(inputs, 0.1):
            raise ValueError(
                f"A tensor of shape {inputs.shape} is normalised, but not as this model's "
                f"preprocessing does it, to {self.sample.shape[1:]}. Give that "
                "preprocessing along with the model, or photos that are not normalised."
            )
        view = self.view(inputs)
        view.info[MODEL_VIEW] = "1"
        return view
