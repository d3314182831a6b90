"""The peer: onnxruntime with NVIDIA's TensorRT-RTX provider, set up as its manual advises.

    pip install onnxruntime-ep-nv-tensorrt-rtx-cu13==0.4.0

With ENGINE_CACHE_BENCHMARK_REHEARSAL=1 the CPU answers instead, to try a benchmark with no GPU.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Shape = Sequence[int]


@functools.cache
def devices() -> list[Any]:
    """Load the provider. A benchmark that leaves imports out of its times calls this first."""
    if _rehearsing():
        return []
    import onnxruntime_ep_nv_tensorrt_rtx as plugin

    library = Path(plugin.get_library_path())
    with contextlib.suppress(OSError):  # the package has this under a name that no loader tries
        ctypes.CDLL(str(next(library.parent.glob("libcudart.so.13.*"), "libcudart.so.13")))
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), str(library))
    found = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]
    if not found:
        raise RuntimeError("NVIDIA's provider found no GPU.")
    return found[:1]


def open_session(
    model: str | Path,
    folder: str | Path,
    shapes: Mapping[str, tuple[Shape, Shape, Shape]] | None = None,
    *,
    cuda_graphs: bool = True,
    whole: bool = True,
) -> onnxruntime.InferenceSession:
    """Build into an empty `folder`, or restart from the engine and the kernels that it holds.

    `shapes` has each input's least, best and greatest shape. The provider computes in the
    model's own types, and writes its kernels by the time that the process ends. Unless `whole` is
    false, it is an error if it leaves any node to the CPU.
    """
    context, kernels = Path(folder, "context.onnx"), Path(folder, "kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    if _rehearsing():
        return onnxruntime.InferenceSession(str(model))

    chosen = {"enable_cuda_graph": str(int(cuda_graphs)), "nv_runtime_cache_path": str(kernels)}
    for index, bound in enumerate(("min", "opt", "max") if shapes else ()):
        chosen[f"nv_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, three[index]))}" for name, three in shapes.items()
        )
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices(), chosen)
    if whole:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if not (restart := context.exists()):
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(context))
        options.add_session_config_entry("ep.context_embed_mode", "0")
    source = str(context if restart else model)
    session = onnxruntime.InferenceSession(source, options, enable_fallback=0)
    if not restart and not (context.exists() and b"EPContext" in context.read_bytes()):
        context.unlink(missing_ok=True)
        raise RuntimeError(f"NVIDIA's provider took no part of {model}.")
    return session


def on_device(session: onnxruntime.InferenceSession, **tensors: Any) -> Callable[[], None]:
    """Bind FP32 tensors of PyTorch to a session's inputs and outputs, and return its call."""
    binding, inputs = session.io_binding(), {each.name for each in session.get_inputs()}
    for name, tensor in tensors.items():
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, tensor.device.type, 0, np.float32, tuple(tensor.shape), tensor.data_ptr())
    return functools.partial(session.run_with_iobinding, binding)


def _rehearsing() -> bool:
    return os.environ.get("ENGINE_CACHE_BENCHMARK_REHEARSAL") == "1"
