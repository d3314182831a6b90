"""Where TensorRT-RTX and classic TensorRT differ."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from engine_cache.errors import ParamsError
from engine_cache.process.machine import Device
from engine_cache.spec.params import SETTINGS, BuildParams
from engine_cache.spec.tensors import TensorSpec

if TYPE_CHECKING:
    import tensorrt

    from engine_cache.spec.classic_api import TensorRT

MODULES = {"rtx": "tensorrt_rtx", "tensorrt": "tensorrt"}
# The shared libraries that make a plan, with the main one first.
LIBRARIES = {
    "rtx": ("tensorrt_rtx", "tensorrt_onnxparser_rtx"),
    "tensorrt": ("nvinfer", "nvonnxparser", "nvinfer_plugin"),
}
_PACKAGES = {"rtx": "tensorrt-rtx", "tensorrt": "tensorrt"}

_TITLES = {"rtx": "TensorRT-RTX", "tensorrt": "classic TensorRT"}
_LISTED_FOR_RTX = ("sm_75", "sm_86", "sm_89", "sm_120", "sm_121")  # in its support matrix


class Release(NamedTuple):
    version: str
    cuda: str  # the major version that the wheel is for; empty for a system package


class _Package(NamedTuple):
    info: Path  # its dist-info folder
    release: Release
    has_libraries: bool


def default_backend() -> str:
    return "tensorrt" if installed("tensorrt") else "rtx"


def installed(backend: str) -> Release | None:
    """Find a flavour's version without importing it, or importlib.metadata: both are slow."""
    spec = importlib.util.find_spec(MODULES[backend])
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin)
    site = source.parent.parent
    return _release_in(site, site.stat().st_mtime_ns, MODULES[backend]) or _declared_in(source)


@functools.lru_cache(maxsize=8)
def _release_in(site: Path, _changed: int, module: str) -> Release | None:
    packages = _packages_in(site, module)
    # The wheel with the libraries decides what is built. The others only point at it.
    wheels = [package for package in packages if package.has_libraries]
    if len(wheels) > 1:  # they share their files' names, so the last one installed has won
        wheels = [wheel for wheel in wheels if _is_intact(wheel)] or wheels
    best = max(wheels or packages, key=lambda package: package.release[::-1], default=None)
    return best.release if best else None


def _packages_in(site: Path, module: str) -> list[_Package]:
    pattern = re.compile(rf"{module}(?:_cu(\d+))?(_libs)?-(\d[^-]*)(?:-py.*)?\.(?:dist|egg)-info")
    matches = (pattern.fullmatch(entry.name) for entry in site.iterdir())
    return [_Package(site / m[0], Release(m[3], m[1] or ""), bool(m[2])) for m in matches if m]


def _recorded_sizes(wheel: _Package) -> dict[str, int]:
    """Return the size of each library that a wheel installed, by its path from the site."""
    try:
        record = (wheel.info / "RECORD").read_text(errors="replace")
    except OSError:
        return {}
    rows = re.findall(r"^([^,\n]+\.so[\d.]*),.*,(\d+)$", record, re.MULTILINE)
    return {name: int(size) for name, size in rows}


def _is_intact(wheel: _Package) -> bool:
    sizes = _recorded_sizes(wheel)
    with contextlib.suppress(OSError):
        actual = {name: (wheel.info.parent / name).stat().st_size for name in sizes}
        return bool(sizes) and actual == sizes
    return False


def may_be_of(library: Path, module: str, release: Release) -> bool:
    """Whether a loaded library can be this release's. It doesn't say which CUDA it is for."""
    spec = importlib.util.find_spec(module)
    site = Path(spec.origin).parent.parent if spec and spec.origin else library.parent
    is_ours = library.parent == (site / f"{module}_libs").resolve()
    for folder in (site,) if is_ours else (library.parent.parent, site):
        if wheels := [each for each in _packages_in(folder, module) if each.has_libraries]:
            # A package that names no CUDA leaves that to the wheel, wherever it is installed.
            ours = [w for w in wheels if w.release == release or not release.cuda]
            if len(wheels) == 1 and library.parent == (folder / f"{module}_libs").resolve():
                return bool(ours)  # even if a packager has stripped it since
            sizes = (size for wheel in ours for size in _recorded_sizes(wheel).values())
            return library.stat().st_size in sizes
    return True  # a system package, which is for no particular CUDA


def _declared_in(source: Path) -> Release | None:
    """A system package is often linked or mounted into an environment without its dist-info."""
    match = re.search(rb'^__version__ = "(\d+\.[\w.]+)"', source.read_bytes(), re.MULTILINE)
    return Release(match[1].decode(), "") if match else None


def require_installed(backend: str) -> Release:
    if release := installed(backend):
        return release
    raise ParamsError(
        f"The backend {backend!r} is not installed.",
        f"Run `pip install {_PACKAGES[backend]}`, or choose the other one with backend= "
        "(--backend, $ENGINE_CACHE_BACKEND).",
    )


def import_tensorrt(backend: str) -> "TensorRT":
    require_installed(backend)
    return cast("TensorRT", importlib.import_module(MODULES[backend]))


def refuse_ignored(params: BuildParams, backend: str, version: str) -> None:
    """Refuse the settings that this flavour would take without a word, and not obey."""
    for name, value in params.given().items():
        if (other := SETTINGS[name].only_on) and other != backend:
            raise ParamsError(
                f"{_TITLES[backend]} would ignore {name}={value!r}.",
                f"Leave it out, or build with {_TITLES[other]} (backend={other!r}).",
            )
    if backend == "rtx":
        return
    major = int(version.partition(".")[0])
    if major < 10:
        raise ParamsError(f"TensorRT {version} is too old.", "Install 10 or later, or use RTX.")
    if params.dla_core is not None and major != 10:
        raise ParamsError(
            f"dla_core makes a weakly typed build, which TensorRT {version} lacks.",
            "Use TensorRT 10.",
            setting="dla_core",
        )
    compatible = params.version_compatible or params.hardware_compatibility != "none"
    if compatible and "no_native_instancenorm" in params.parser_flags:
        raise ParamsError(
            "A version- or hardware-compatible plan needs TensorRT's own InstanceNormalization.",
            "Leave out the parser flag no_native_instancenorm.",
        )


def ways_off_gpu(backend: str, device: Device | None) -> str:
    """Say what to do if TensorRT fails on a GPU that it is not made for. Else, nothing."""
    if backend != "rtx" or device is None or device.architecture in _LISTED_FOR_RTX:
        return ""
    return (
        f"NVIDIA doesn't list GPUs like the {device.name} ({device.architecture}) for "
        "TensorRT-RTX. Use classic TensorRT: run `pip install 'tensorrt>=10,<12'`, and leave "
        "backend and $ENGINE_CACHE_BACKEND unset. Or run `pip install 'tensorrt-rtx==1.6.1.*'`, a "
        "release that runs on the H100 and H200 all the same."
    )


def has_runtime_cache(backend: str) -> bool:
    """RTX compiles kernels when a plan is loaded, so that is the work to keep."""
    return backend == "rtx"


def records_own_graphs(backend: str) -> bool:
    """RTX keeps a CUDA graph itself, since it swaps kernels as it compiles better ones."""
    return backend == "rtx"


def always_rounds_products(backend: str, architecture: str) -> bool:
    """RTX multiplies FP32 values in TF32 whatever its flag says. Turing has no TF32."""
    return backend == "rtx" and architecture != "sm_75"


def keeps_stale_sizes(backend: str) -> bool:
    """When only the values of a shape input change, RTX launches its kernels at their old size."""
    return backend == "rtx"


def require_trusted_format(backend: str, spec: TensorSpec, is_output: bool) -> None:
    """Refuse the vectorised formats for which RTX was seen to use another layout than it states."""
    if backend != "rtx" or spec.format not in ("chw4", "hwc8", "hwc16"):
        return
    channels, width = spec.shape[-3], int(spec.format[3:])
    if channels not in range(1, 5) if spec.format == "chw4" else is_output and channels % width:
        raise ParamsError(
            f"TensorRT-RTX can't be relied on to lay out {spec.name!r}, with {channels} channels, "
            f"as {spec.format}. It takes chw4 for up to 4 channels, and hwc8 or hwc16 outputs "
            "whose channels fill whole vectors.",
            "Choose another of io_formats.",
        )


def has_timing_cache(backend: str) -> bool:
    """Classic TensorRT times kernels while it builds, so that is the work to keep."""
    return backend == "tensorrt"


def load_plugins(
    trt: "TensorRT", logger: "tensorrt.ILogger", libraries: Iterable[str | os.PathLike[str]]
) -> None:
    """Register TensorRT's own plugins, then the user's libraries."""
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    for path in libraries:
        _load_library(trt, os.fspath(path))


@functools.cache
def _load_library(trt: "TensorRT", path: str) -> None:
    import ctypes

    registry = trt.get_plugin_registry()
    known, was_loaded = len(registry.all_creators or ()), False
    with contextlib.suppress(OSError):
        was_loaded = bool(ctypes.CDLL(path, mode=os.RTLD_NOLOAD))
    try:
        library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ParamsError(
            f"The plugin library can't be loaded: {error}.",
            "Build it for this machine and this TensorRT.",
        ) from None
    # TensorRT refuses a library whose plugins it has already: most register them as they are
    # loaded, and the program may have registered this one itself.
    exports = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if not exports or len(registry.all_creators or ()) > known:
        return
    if not registry.load_library(path) and not was_loaded:
        raise ParamsError(
            f"TensorRT refused the plugin library {path}.",
            "Build it for this version, and load no other library with the same plugins.",
        )
