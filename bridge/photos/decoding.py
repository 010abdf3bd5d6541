"""One photo, as the RGB picture that a viewer would show."""

import base64
import io

import numpy as np
from PIL import Image, ImageOps

from coe_jax.files import PathLike

# Above any camera's frame but the 200-megapixel modes, and under Pillow's own hard limit.
MAX_PIXELS = 170_000_000


class UnreadableImageError(ValueError):
    """A file that cannot be used as a photo."""


def to_rgb(image: Image.Image) -> Image.Image:
    """Turns it upright, stretches deep greyscale to 8 bits, and lays transparency on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # X-rays often fill only 12 of their 16 bits, so the picture's own range is used.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        values -= min(values.min(), 0)
        image = Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_photo(path: PathLike) -> Image.Image:
    """Reads a photo, or raises `UnreadableImageError` with the file's name and the cause."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels"
                )
            return to_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"Cannot read {path}: {cause}") from error


def data_url(picture: Image.Image, quality: int = 82) -> str:
    """The picture as a JPEG that can sit in a page or a request."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
