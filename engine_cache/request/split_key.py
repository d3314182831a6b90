"""The entry of a split model, as it follows from the key of the whole engine."""

from engine_cache.spec.key import Key
from engine_cache.store.tiers import Tiers

_RECIPE = "3"  # raise it when the same request is split in another way


def split_key(whole: Key) -> Key:
    return Key({**whole.parts, "split": _RECIPE}, whole.labels)


def why_not_whole(tiers: Tiers, whole: Key) -> str | None:
    """Say what this machine has in the engine's place, if the model was split."""
    if not (entry := tiers.find("split", split_key(whole).digest)):
        return None
    if entry.description["refusal"]:
        return "TensorRT can't take it, and InferenceSession leaves it to onnxruntime"
    return "TensorRT can't take it whole, and it is cached in parts, which InferenceSession runs"
