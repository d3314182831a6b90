"""From a TensorRT network to a plan: profiles, builder settings and the build itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_cache.builder.compiling.network import Network, has_shapes, reasons
from engine_cache.builder.compiling.refusals import compiler_refusal
from engine_cache.display import log
from engine_cache.errors import ParamsError, suggest
from engine_cache.process import events
from engine_cache.spec import flavours
from engine_cache.spec.params import BuildParams
from engine_cache.spec.profiles import Dims, Profile
from engine_cache.spec.target import PORTABLE, Target
from engine_cache.spec.tensors import TensorSpec, dtype_name, shape_of

if TYPE_CHECKING:
    import tensorrt


@dataclass(frozen=True)
class Plan:
    data: Any = field(repr=False)  # any buffer, or the file that holds it
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]


def input_dims(network: Network) -> dict[str, Dims]:
    return {
        tensor.name: [
            size if size >= 0 else tensor.get_dimension_name(axis) or None
            for axis, size in enumerate(shape_of(tensor.shape))
        ]
        for tensor in network.inputs
    }


def compile_network(
    network: Network,
    params: BuildParams,
    target: Target,
    profiles: Sequence[Profile],
    timing_cache: Path | None = None,
    graph: Path | None = None,  # the model that was parsed, in which an error finds its node
) -> Plan:
    _add_profiles(network, params, profiles)
    if not has_shapes(network):
        raise compiler_refusal(network.trt, reasons(), graph)
    _set_formats(network, params.io_formats)
    for tensor in network.inputs + network.outputs:
        spec = _spec(tensor, params)
        flavours.require_trusted_format(target.backend, spec, tensor.is_network_output)
    _set_options(network, params)
    set_architecture(network, target)
    if params.refittable and target.device is None:
        raise ParamsError("A refittable engine can be built only where there is a GPU.")
    timings = _attach_timing_cache(network, timing_cache) if timing_cache else None
    network.config.progress_monitor = monitor = _progress_monitor(network.trt)

    data = network.builder.build_serialized_network(network.definition, network.config)
    del monitor
    if data is None:
        raise compiler_refusal(network.trt, reasons(), graph)
    if timing_cache and timings:
        timing_cache.write_bytes(timings.serialize())
    inputs = [
        replace(_spec(tensor, params), profiles=tuple(p[tensor.name] for p in profiles))
        for tensor in network.inputs
    ]
    return Plan(data, inputs, [_spec(tensor, params) for tensor in network.outputs])


def _spec(tensor: "tensorrt.ITensor", params: BuildParams) -> TensorSpec:
    layout = params.io_formats.get(tensor.name, "chw")
    return TensorSpec(tensor.name, dtype_name(tensor.dtype), shape_of(tensor.shape), format=layout)


def _add_profiles(network: Network, params: BuildParams, profiles: Sequence[Profile]) -> None:
    shape_inputs = [tensor.name for tensor in network.inputs if tensor.is_shape_tensor]
    for name in params.shape_values.keys() - shape_inputs:
        raise ParamsError(
            f"shape_values: {name!r} is not an input whose values set a shape.",
            suggest(name, shape_inputs),
            setting="shape_values",
        )
    for name in shape_inputs:
        if name not in params.shape_values:
            raise ParamsError(
                f"The values of input {name!r} set a shape inside the model, so TensorRT needs "
                "their range.",
                f"Add shape_values={{{name!r}: (MIN, OPT, MAX)}} (--shape-values), or fix it with "
                f"constants={{{name!r}: VALUE}} (--constant).",
                setting="shape_values",
            )
    fix_settled_axes(network, profiles)
    open_inputs = [tensor.name for tensor in network.inputs if -1 in shape_of(tensor.shape)]
    if len(profiles) > 1 and not open_inputs:
        raise ParamsError("The model's inputs have fixed shapes, so it can't use several profiles.")
    for ranges in profiles if open_inputs or shape_inputs else ():
        profile = network.builder.create_optimization_profile()
        try:
            for name in open_inputs:
                profile.set_shape(name, *(network.trt.Dims(list(shape)) for shape in ranges[name]))
            for name in shape_inputs:
                profile.set_shape_input(name, *params.shape_values[name])
        except (ValueError, RuntimeError) as error:
            raise ParamsError(f"TensorRT rejected the range of {name!r}: {error}") from None
        if network.config.add_optimization_profile(profile) < 0:
            raise ParamsError(f"TensorRT rejected the profile {ranges}: {reasons()}")


def fix_settled_axes(network: Network, profiles: Sequence[Profile]) -> None:
    """The plan has a size for an axis that no profile lets vary, so its description should."""
    for tensor in network.inputs:
        shapes = [shape for profile in profiles for shape in profile[tensor.name]]
        settled = tuple(min(s) if len(set(s)) == 1 else -1 for s in zip(*shapes, strict=True))
        if settled != shape_of(tensor.shape):
            tensor.shape = network.trt.Dims(list(settled))


def _set_formats(network: Network, formats: Mapping[str, str]) -> None:
    tensors = {tensor.name: tensor for tensor in network.inputs + network.outputs}
    for name, layout in formats.items():
        if name not in tensors:
            raise ParamsError(
                f"io_formats: no input or output is {name!r}.",
                suggest(name, tensors),
                setting="io_formats",
            )
        if layout != "chw" and len(tensors[name].shape) < 3:
            raise ParamsError(
                f"io_formats: {layout} needs C, H and W axes, and {name!r} lacks them.",
                setting="io_formats",
            )
        member = getattr(network.trt.TensorFormat, "LINEAR" if layout == "chw" else layout.upper())
        tensors[name].allowed_formats = 1 << int(member)


def _set_options(network: Network, params: BuildParams) -> None:
    trt, config, given = network.trt, network.config, params.given()
    if not params.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if params.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(params.workspace))
    if "optimization_level" in given:
        config.builder_optimization_level = params.optimization_level
    if "hardware_compatibility" in given:
        level = getattr(trt.HardwareCompatibilityLevel, params.hardware_compatibility.upper(), None)
        if level is None:
            raise ParamsError(f"TensorRT {trt.__version__} lacks {params.hardware_compatibility}.")
        config.hardware_compatibility_level = level
    if "profiling_verbosity" in given:
        verbosity = params.profiling_verbosity.upper()
        config.profiling_verbosity = getattr(trt.ProfilingVerbosity, verbosity)
    if params.refittable:
        config.set_flag(trt.BuilderFlag.REFIT)
    if params.sparse_weights:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if params.version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
        if trt.__name__ == "tensorrt_rtx":  # it has no lean runtime to embed
            config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)


def refuse_rounded_products(network: Network) -> None:
    kinds = "ATTENTION_INPUT", "CONVOLUTION", "DECONVOLUTION", "EINSUM", "MATRIX_MULTIPLY"
    for layer in network.layers:
        if layer.type.name in kinds and dtype_name(layer.get_input(0).dtype) == "float32":
            raise ParamsError(
                f"TensorRT-RTX would ignore tf32=False for the layer {layer.name!r}.",
                "Drop that setting, give the model as ONNX, or build with classic TensorRT.",
                setting="tf32",
            )


def set_architecture(network: Network, target: Target) -> None:
    if target.backend != "rtx" or (architecture := target.architecture) == PORTABLE:
        return
    rtx: Any = network  # it has names that classic TensorRT lacks
    members = rtx.trt.ComputeCapability.__members__
    known = {f"sm_{name[2:]}": member for name, member in members.items() if name.startswith("SM")}
    if architecture not in known:
        raise ParamsError(
            f"TensorRT-RTX {network.trt.__version__} can't build for {architecture}.",
            f"Set target to one of {', '.join([PORTABLE, *known])}.",
        )
    rtx.config.num_compute_capabilities = 1
    if not rtx.config.set_compute_capability(known[architecture], 0):
        raise ParamsError(f"TensorRT rejected the target {architecture}: {reasons()}")


def _attach_timing_cache(network: Network, path: Path) -> "tensorrt.ITimingCache | None":
    for stored in (path.read_bytes() if path.exists() else b"", b""):
        cache = network.config.create_timing_cache(stored)
        if cache is not None and network.config.set_timing_cache(cache, False):
            return cache
        log.info("TensorRT would not take the stored timing cache. Starting a new one.")
    return None


def _progress_monitor(trt: Any) -> Any:
    steps: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, name: str, parent: str | None, count: int) -> None:
            steps[name] = count

        def step_complete(self, name: str, step: int) -> bool:
            events.progress(f"{name} {step + 1}/{steps.get(name, '?')}")
            return True

        def phase_finish(self, name: str) -> None:
            steps.pop(name, None)

    return Monitor()
