"""Which of a model's layers each of TensorRT's kernels works for, and so where the time goes."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_NUMBERING = re.compile(r"_myl\d+_\d+$")
_JOINT = re.compile(r" ?\+ ?| \|\| ")
_ADDED = re.compile(r"(.+)/(?:Cast|Concat|Reshape|Sub|Unsqueeze)(?:_\d+)?")  # for tf32=False
_SOURCE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)", re.DOTALL)


class Kernel(NamedTuple):
    name: str
    ms: float
    layers: Sequence[str]  # its time is shown at the first of them


@dataclass(frozen=True)
class Times:
    kernels: Sequence[Kernel]
    setting: str  # the GPU, and the inputs' shapes

    @property
    def ms(self) -> float:
        return sum(kernel.ms for kernel in self.kernels)

    def share(self, kernels: Sequence[Kernel]) -> float:
        return sum(kernel.ms for kernel in kernels) / (self.ms or 1)

    def by_layer(self) -> dict[str, list[Kernel]]:
        """Return the kernels that each layer has a part in."""
        found = defaultdict(list)
        for kernel in self.kernels:
            for layer in kernel.layers:
                found[layer].append(kernel)
        return dict(found)


def attribute(ms: Mapping[str, float], description: str, work: Mapping[str, float]) -> list[Kernel]:
    """`description` is the inspector's JSON, and `work` has every layer's multiply-adds.

    A fused kernel's time can't be divided. It goes to the layer that the kernel is named after,
    or else to the busiest of its layers that has no kernel named after it.
    """
    sources = _sources(description)
    respelled = defaultdict(list)  # TensorRT writes some names with underscores
    for layer in work:
        respelled[_respelled(layer)].append(layer)

    def meant(text: str) -> list[str]:
        alike = [text] if text in work else respelled.get(_respelled(text), [])
        if not alike and (added := _ADDED.fullmatch(text)):
            return meant(added[1])
        return alike if len(alike) == 1 else []

    def namesakes(kernel: str) -> list[str]:
        bare = _NUMBERING.sub("", kernel)
        return meant(bare) or [layer for part in _JOINT.split(bare) for layer in meant(part)]

    named = {kernel: namesakes(kernel) for kernel in ms}
    taken = {layer for layers in named.values() for layer in layers[:1]}
    kernels = []
    for kernel, own in named.items():
        fused = [layer for source in sources.get(kernel, ()) for layer in meant(source)]
        fused.sort(key=lambda layer: (layer in taken, -work[layer]))
        kernels.append(Kernel(kernel, ms[kernel], list(dict.fromkeys([*own, *fused]))))
    return kernels


def _sources(description: str) -> dict[str, list[str]]:
    try:
        listed = json.loads(description, strict=False)["Layers"]
    except ValueError:  # a layer's odd name may break it. The kernels' own names remain.
        return {}
    detailed = (each for each in listed if isinstance(each, dict))
    return {each["Name"]: _SOURCE.findall(each.get("Metadata", "")) for each in detailed}


def _respelled(name: str) -> str:
    return re.sub(r"[^\w/]", "_", name)
