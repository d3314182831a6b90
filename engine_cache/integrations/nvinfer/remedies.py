"""A build's errors in a config's terms, since its user has keys and not BuildParams."""

import re

from engine_cache.errors import EngineCacheError
from engine_cache.integrations.nvinfer.properties import DIMS_KEYS, Properties

# What starts the message and states the cause, the keys at fault, and the remedy.
_KNOWN = (
    (
        r"Open dimensions have no range in .*?\)\.",
        DIMS_KEYS,
        "Give the first input's size as infer-dims=CHANNELS;HEIGHT;WIDTH. Other inputs' sizes "
        "must be fixed in the model.",
    ),
    (
        r"Axis [1-9]\d* of input .*? was asked for\.|Input .*? given for it has rank \d+\.",
        DIMS_KEYS,
        "Give the model's sizes, without the batch, or remove this key.",
    ),
    (
        r"color=.*?\.(?= Set color)",
        ("model-color-format",),
        "Set model-color-format (0 RGB, 1 BGR, 2 gray) and network-input-order (0 NCHW, 1 NHWC) "
        "to match.",
    ),
    (
        r"input_order is nhwc, .*?\.(?= The setting)",
        ("network-input-order",),
        "This key states the model's layout, and does not change it. Use 0 for NCHW.",
    ),
)


def reworded(error: EngineCacheError, properties: Properties) -> EngineCacheError:
    for pattern, keys, remedy in _KNOWN:
        if cause := re.match(pattern, str(error)):
            key = next((key for key in keys if properties.get(key) is not None), "")
            return properties.error(key, f"{cause[0].rstrip('.')}. {remedy}")
    return error
