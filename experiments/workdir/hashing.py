"""Makes cache keys from the content of values."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """Makes a key from JSON values, dataclasses, bytes and arrays."""

    def encode(value: Any) -> Any:
        """Converts a value that JSON cannot hold: bytes and arrays become their hashes."""
        if dataclasses.is_dataclass(value):
            return vars(value)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        array = np.ascontiguousarray(value)
        if array.dtype == object:
            raise TypeError(f"{value!r} cannot be part of a cache key.")
        content = array.reshape(-1).view(np.uint8)  # bfloat16 has no buffer of its own
        return [array.shape, str(array.dtype), hashlib.sha256(content.data).hexdigest()]

    text = json.dumps(parts, sort_keys=True, default=encode)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
