"""Which TensorRT builds a plan, and for which GPU."""

import os
import sys
from dataclasses import asdict, dataclass
from typing import Any, Self

from engine_cache.errors import GpuError, ParamsError
from engine_cache.process import machine
from engine_cache.process.machine import Device
from engine_cache.spec import flavours, values
from engine_cache.spec.params import BACKENDS, BuildParams

PORTABLE = "portable"
_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
TARGET_PARTS = ("backend", "tensorrt", "cuda", "platform", "target", "device", _TF32_OVERRIDE)
_OLDEST_PORTABLE = 80  # RTX's default plan serves Ampere and later


@dataclass(frozen=True)
class Target:
    backend: str
    version: str
    cuda: str
    architecture: str
    device: Device | None  # the GPU in this machine, if there is one
    tf32_override: str = ""  # TensorRT obeys this variable over its own flag, and so must the key

    @property
    def runs_here(self) -> bool:
        """Whether there is a GPU, and the plan is meant for its kind."""
        return self.device is not None and self.architecture in (PORTABLE, self.device.architecture)

    def key_parts(self) -> dict[str, str]:
        parts = {
            "backend": self.backend,
            "tensorrt": self.version,
            "cuda": self.cuda,
            "platform": f"{sys.platform}-{os.uname().machine}",
            "target": self.architecture,
        }
        if self.backend == "tensorrt" and self.device:
            parts["device"] = self.device.identity
        if self.tf32_override:
            parts[_TF32_OVERRIDE] = self.tf32_override
        return parts

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "device": data["device"] and Device(**data["device"])})


def choose_backend(pinned: str | None) -> str:
    if not (wanted := pinned or os.environ.get("ENGINE_CACHE_BACKEND")):
        return flavours.default_backend()
    what = "backend or $ENGINE_CACHE_BACKEND"
    return values.checked(values.choice(*BACKENDS), wanted, what, setting="backend")


def resolve_target(params: BuildParams) -> Target:
    backend = choose_backend(params.backend)
    release = flavours.require_installed(backend)
    flavours.refuse_ignored(params, backend, release.version)
    machine.forget_failed_probe()
    device = find_device(params.gpu)
    if backend == "rtx":
        too_old = device and int(device.architecture.removeprefix("sm_")) < _OLDEST_PORTABLE
        architecture = params.target or (device.architecture if device and too_old else PORTABLE)
    else:
        if device is None:
            raise _no_gpu("Classic TensorRT", ", or use backend='rtx'")
        architecture = device.architecture
        if params.target not in (None, architecture):
            raise ParamsError(
                f"Classic TensorRT builds only for the GPU at hand, which is {architecture}, not "
                f"{params.target}.",
                "Use backend='rtx', or see hardware_compatibility.",
            )
    override = os.environ.get(_TF32_OVERRIDE, "")
    if override == "1" and not params.tf32:
        raise ParamsError(
            f"${_TF32_OVERRIDE} is 1, which makes TensorRT ignore tf32=False.",
            "Unset the variable.",
            setting="tf32",
        )
    return Target(backend, release.version, release.cuda, architecture, device, override)


def find_device(index: int) -> Device | None:
    devices = machine.gpus().devices
    if devices and index >= len(devices):
        raise ParamsError(f"There is no GPU {index}.", f"Set gpu from 0 to {len(devices) - 1}.")
    return devices[index] if devices else None


def require_device(index: int, purpose: str, alternative: str = "") -> Device:
    machine.forget_failed_probe()
    if device := find_device(index):
        return device
    raise _no_gpu(purpose, alternative)


def _no_gpu(purpose: str, alternative: str) -> GpuError:
    return GpuError(
        f"{purpose} needs a GPU, and there is none: {machine.gpus().problem}.",
        f"Run this on a machine with an NVIDIA GPU{alternative}.",
    )
