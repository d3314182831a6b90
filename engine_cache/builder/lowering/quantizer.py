"""Deciding which layers are quantized, and writing their Q/DQ nodes into a graph."""

import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine_cache.builder.calibration.choices import Choices
from engine_cache.builder.calibration.statistics import Histogram
from engine_cache.builder.job import Job
from engine_cache.builder.lowering.adjustments import Adjustments
from engine_cache.builder.lowering.left_out import left_out
from engine_cache.builder.lowering.ranges import find_ranges
from engine_cache.display import first_few, log
from engine_cache.errors import BuildError, CalibrationError, ParamsError, suggest
from engine_cache.graph.marks import is_kept_in_fp32
from engine_cache.graph.names import NameMaker
from engine_cache.graph.opsets import upgrade
from engine_cache.graph.precision import biases, equalizing, placement
from engine_cache.graph.precision.decoding import decoding_nodes
from engine_cache.graph.precision.placement import Site
from engine_cache.graph.precision.weights import Format, quantize_weight
from engine_cache.graph.surgery import Inserter, values_of
from engine_cache.spec.precisions import QUANTIZED

_THREADS = 8  # each holds a few copies of one weight
_LEFT_OUT = ("outlier_layers", "pooled_layers", "patch_layers", "noisy_layers", "padded_layers")


class InputRange(NamedTuple):
    """The tensor that a layer reads, what calibration saw of it, and where it is clipped."""

    tensor: str
    histogram: Histogram | None
    clip: float | None  # None if it is smoothed or equalized, which gives each channel its own


class _Weight(NamedTuple):
    steps: NDArray[Any]
    scale: NDArray[np.float32]
    bias_change: NDArray[np.float64] | None


class Quantizer:
    """Calibrates a model once, and then quantizes any of `layers` in copies of it."""

    def __init__(self, model: ir.Model, job: Job, form: Format, chosen: Mapping[str, str]) -> None:
        """`chosen` holds the precisions that the user has set, by node."""
        self._form, self._params, self._backend = form, job.params, job.target.backend
        self._floating = {name for name, precision in chosen.items() if precision not in QUANTIZED}
        exact = {*decoding_nodes(model), *filter(is_kept_in_fp32, model.graph)}
        self._floating.update(node.name or "" for node in exact if node.name not in chosen)
        self._weights: dict[str, _Weight] = {}
        wanted = self._wanted(model, chosen)
        self._ranges = find_ranges(model, job, form.name)
        self.report = dict(self._ranges.report)
        self.from_table = self._ranges.choices
        spared = {*self.from_table.unquantized, *self.from_table.fp32}.difference(chosen)
        if named := [node.name for node in model.graph if node.name in spared]:
            self.report["spared_by_table"] = named
        self._adjusted = Adjustments(self._ranges, form)
        # New weights for a refit would lack the factors, and not suit the biases.
        may_adjust = form.precision.is_integer and not job.params.refittable
        if may_adjust:  # before a table leaves layers out, as it is with the table's samples
            self._adjusted.choose_equalizing(wanted)
        unquantized = set(self.from_table.unquantized).difference(chosen)
        wanted = [node for node in wanted if node.name not in unquantized]
        if form.precision.is_integer:
            wanted = self._worth_quantizing(model, wanted, chosen)
        if may_adjust:
            wanted = self._adjust(wanted, chosen)
        self.layers = self._with_ranges(model, wanted, chosen)

    @property
    def maxima(self) -> dict[str, float]:
        """The largest magnitude of each calibrated tensor, over all the samples."""
        histograms = self._ranges.statistics.histograms if self._ranges.statistics else {}
        return {name: histogram.maximum for name, histogram in histograms.items()}

    def input_ranges(self, model: ir.Model, spared: Collection[str]) -> dict[str, InputRange]:
        """Return the range of each layer's input, in the graph that spares these layers."""
        sites, _, amax = self._plan(model, set(self.layers).difference(spared))
        histograms = self._ranges.statistics.histograms if self._ranges.statistics else {}
        return {
            str(site.node.name): InputRange(
                site.name,
                histograms.get(site.name),
                None if self._adjusted.scaling(site.node) else amax[site.name],
            )
            for site in sites
            if site.node is site.layer
        }

    def choices(self, unquantized: Collection[str], fp32: Collection[str]) -> Choices:
        """Return all that a table must carry to give the graph that spares these layers."""
        by_rule = (self.report.get(reason, ()) for reason in _LEFT_OUT)
        layers = set(unquantized).union(self.from_table.unquantized, *by_rule)
        adjusted = self._adjusted
        scaled = adjusted.smoothed | adjusted.equalized
        return Choices(True, layers, fp32, scaled, adjusted.shifted, adjusted.means)

    def insert(self, model: ir.Model, layers: Collection[str]) -> list[tuple[Site, ir.Value]]:
        """Quantize these layers in place. Returns each replaced input, with the value that it had.

        Weights that are no longer read stay in the graph.
        """
        upgrade(model, self._form.precision.opset)
        sites, fusing, amax = self._plan(model, layers)
        new_name, order = NameMaker(model), {node: n for n, node in enumerate(model.graph)}
        # Whichever layers are spared, so that each has the same weight in every graph.
        for value in values_of(model.graph):
            if scaled := self._adjusted.equalized.get(value.name or ""):
                equalizing.equalize(value, scaled.factors, new_name)
        weighted = [site.node for site in sites if site.node is site.layer]
        with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(self._quantize_weight, weighted))
        replacements = [
            (Site(node, 1, node), self._weight(node, Inserter(node, new_name))) for node in weighted
        ]
        for node in weighted:
            change = self._weights[node.name or ""].bias_change
            if change is not None and (bias := biases.bias_site(node)):
                moved = biases.moved_bias(bias, change, Inserter(bias.node, new_name))
                replacements.append((bias, moved))
        made: dict[tuple[str, bool], ir.Value] = {}
        for site in sorted((*sites, *fusing), key=lambda site: order[site.node]):
            smoothed = self._adjusted.smoothing(site.node)
            if (key := (site.name, smoothed is not None)) not in made:
                insert, value = Inserter(site.node, new_name), site.tensor
                dtype = placement.weight_type(site.layer)
                if smoothed:
                    value = insert.value("Mul", value, insert.constant(smoothed.factors, dtype))
                scale = self._form.scale((smoothed.amax if smoothed else amax[site.name]) or 1)
                if site.name in self._adjusted.shifted:
                    scale, shift = self._adjusted.shift(site.node)
                    value = insert.value("Add", value, insert.constant(-shift, dtype))
                elif self._form.precision.is_integer and placement.follows_negation(value):
                    most = self._form.precision.largest
                    bounds = (insert.constant(steps * scale, dtype) for steps in (-most, most))
                    value = insert.value("Clip", value, *bounds)
                made[key] = self._pair(insert, value, scale.astype(dtype))
            replacements.append((site, made[key]))
        changes = [(site, site.tensor) for site, _ in replacements]
        for site, value in replacements:
            site.node.replace_input_with(site.index, value)
        return changes

    def _wanted(self, model: ir.Model, chosen: Mapping[str, str]) -> list[ir.Node]:
        name = self._form.name
        wanted = [
            node
            for node in placement.weighted_layers(model)
            if chosen.get(node.name or "", self._params.precision) == name
            and node.name not in self._floating
        ]
        if not self._form.precision.is_integer:
            without = [node for node in wanted if not placement.has_fp8_kernel(node)]
            if rest := [node for node in wanted if placement.has_fp8_kernel(node)]:
                wanted = rest + [node for node in without if node.name in chosen]
        if not wanted:
            raise BuildError(
                f"Nothing would be in {name}: that takes a Conv, ConvTranspose, Gemm or MatMul "
                "with constant weights, outside any If or Loop and not kept out by "
                "layer_precisions.",
                "Use precision='fp16'.",
            )
        return wanted

    def _adjust(self, wanted: list[ir.Node], chosen: Collection[str]) -> list[ir.Node]:
        """Prepare the layers for INT8, and return those for which that can be done."""
        adjusted = self._adjusted
        hopeless = {node for node in adjusted.choose_smoothing(wanted) if node.name not in chosen}
        if len(hopeless) == len(wanted):
            hopeless.clear()
        if hopeless:
            log.info("%d layers have outliers beyond int8, and are not quantized.", len(hopeless))
        outliers = [node.name for node in wanted if node in hopeless]
        wanted = [node for node in wanted if node not in hopeless]
        adjusted.choose_shifts(wanted)
        adjusted.choose_means(wanted)
        found = {**adjusted.report(wanted), "outlier_layers": outliers}
        self.report |= {k: names for k, names in found.items() if names or self._ranges.statistics}
        return wanted

    def _worth_quantizing(
        self, model: ir.Model, wanted: list[ir.Node], chosen: Collection[str]
    ) -> list[ir.Node]:
        """A layer for which the user has set a precision or a range is not ours to leave out."""
        if (statistics := self._ranges.statistics) is None:
            return wanted
        measured = [node for node in wanted if placement.input_site(node).name in statistics]
        sites, _, amax = self._plan(model, {node.name or "" for node in measured})
        fixed = {s.layer for s in sites if self._ranges.is_given(s.name) or s.layer.name in chosen}
        most = self._form.precision.largest
        steps = {
            site.layer: amax[site.name] / most / self._adjusted.factors(site.layer)
            for site in sites
            if site.node is site.layer
        }
        found = left_out(model, steps, fixed, statistics, self._backend)
        if not (rest := [n for n in wanted if not any(n in each for each in found.values())]):
            return wanted
        for reason, layers in found.items():
            self.report[reason] = [node.name for node in wanted if node in layers]
        return rest

    def _with_ranges(
        self, model: ir.Model, wanted: list[ir.Node], chosen: Collection[str]
    ) -> list[str]:
        """Return the layers whose input has a range, and report or refuse what is amiss."""
        names = {node.name or "" for node in wanted}
        sites, _, amax = self._plan(model, names)
        for name in self._ranges.user.keys() - amax.keys():
            if self._params.io_types.get(name) != "int8":
                known = [site.name for site in self._sites(model, names)]
                raise ParamsError(
                    f"tensor_ranges: no tensor {name!r} is quantized, so its range would have no "
                    "effect.",
                    suggest(name, known),
                    setting="tensor_ranges",
                )
        layers = [site.node.name or "" for site in sites if site.node is site.layer]
        unranged = [site for site in self._sites(model, names) if not self._ranges.has(site.name)]
        matter = {*layers}
        missing = [*{s.name: None for s in unranged if s.node is s.layer or s.layer.name in matter}]
        if stranded := [name for name in names.difference(layers) if not layers or name in chosen]:
            raise CalibrationError(
                f"The layer {min(stranded)!r} can't be {self._form.name}: there is no range for "
                f"{first_few(map(repr, missing))}.",
                "Add samples to the calibration, or set tensor_ranges.",
            )
        if missing:
            log.warning(
                "There is no scale for %s, so %d layers are not quantized. Add samples to the "
                "calibration, or set tensor_ranges.",
                *(first_few(map(repr, missing)), len(names) - len(layers)),
            )
        self.report["tensors_without_scale"] = missing
        return layers

    def _sites(self, model: ir.Model, layers: Collection[str]) -> list[Site]:
        names = set(layers)
        return [
            site
            for site in placement.find_sites(model)
            if site.layer.name in names and site.node.name not in self._floating
        ]

    def _plan(
        self, model: ir.Model, layers: Collection[str]
    ) -> tuple[list[Site], list[Site], dict[str, float]]:
        """Return the inputs that have a range, those that only share one, and the ranges."""
        sites = [site for site in self._sites(model, layers) if self._ranges.has(site.name)]
        able = {site.node for site in sites if site.node is site.layer}
        sites = [site for site in sites if site.layer in able]
        plain = [site for site in sites if not self._adjusted.smoothing(site.node)]
        fusing = placement.fusing_sites(model, plain, self._floating)
        read, amax = {site.name for site in sites}, {}
        for group in placement.scale_groups(sites, fusing):
            scaled = [each.amax for each in map(self._adjusted.equalized.get, group) if each]
            amax.update(dict.fromkeys(group, max(scaled or [self._ranges.of_group(group, read)])))
        return sites, fusing, amax

    def _quantize_weight(self, layer: ir.Node) -> None:
        if (name := layer.name or "") in self._weights:
            return
        array, axis = placement.weight(layer), placement.channel_axis(layer)
        if not np.isfinite(array).all():
            raise BuildError(f"The weight of {name!r} holds NaN or infinity.", "Check the export.")
        if smoothed := self._adjusted.smoothing(layer):
            array = array / np.expand_dims(smoothed.factors, axis or 0)
        steps, scale = quantize_weight(array, axis, self._form)
        change = self._adjusted.bias_change(layer, array, steps, scale)
        self._weights[name] = _Weight(steps, scale, change)

    def _weight(self, layer: ir.Node, insert: Inserter) -> ir.Value:
        steps, scale, _ = self._weights[layer.name or ""]
        scale, axis = scale.astype(placement.weight_type(layer)), placement.channel_axis(layer)
        along = {} if axis is None else {"axis": axis}
        if self._params.refittable:  # the weight keeps its name and its type
            return self._pair(insert, Site(layer, 1, layer).tensor, scale, **along)
        inputs = map(insert.constant, (steps, scale, np.zeros(scale.shape, steps.dtype)))
        return insert.value("DequantizeLinear", *inputs, **along)

    def _pair(
        self, insert: Inserter, value: ir.Value, scale: NDArray[Any], **along: int
    ) -> ir.Value:
        constants = insert.constant(scale), insert.constant(np.zeros(scale.shape, self._form.dtype))
        steps = insert.value("QuantizeLinear", value, *constants, **along)
        return insert.value("DequantizeLinear", steps, *constants, **along)
