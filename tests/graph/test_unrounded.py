"""tf32=False keeps the digits of FP32 products, which TensorRT-RTX would multiply in TF32."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator, ops

from benchmarks.splitting import detector_model
from engine_cache import BuildError, BuildParams, NetworkFunction, ParamsError
from engine_cache.builder.report.kernels import attribute
from engine_cache.graph.mending.unrounded import unround_products
from tests.support import make_model, node, run_onnx, save

# The operator, the shapes of its factors, the rank of its result, and its attributes.
LAYERS = {
    "plain": ("Conv", (2, 16, 6, 6), (16, 16, 3, 3), 4, {"pads": [1] * 4}),
    "grouped": ("Conv", (2, 16, 6, 6), (16, 4, 3, 3), 4, {"group": 4, "strides": [2, 2]}),
    "depthwise": ("Conv", (2, 16, 6, 6), (16, 1, 3, 3), 4, {"group": 16}),
    "transposed": ("ConvTranspose", (2, 16, 6, 6), (16, 16, 2, 2), 4, {"strides": [2, 2]}),
    "transposed groups": ("ConvTranspose", (2, 16, 6), (16, 8, 2), 3, {"group": 2}),
    "matrices": ("MatMul", (2, 5, 64), (64, 16), 3, {}),
    "vector": ("MatMul", (8, 64), (64,), 1, {}),
    "gemm": ("Gemm", (8, 64), (16, 64), 2, {"transB": 1, "alpha": 0.5}),
    "turned gemm": ("Gemm", (64, 8), (64, 16), 2, {"transA": 1}),
    "einsum": ("Einsum", (2, 64, 5), (2, 64, 7), 3, {"equation": "...ki, ...kj -> ...ij"}),
    "implicit einsum": ("Einsum", (8, 64), (16, 64), 2, {"equation": "ik,jk"}),
}
EXACT = BuildParams(tf32=False)


def normal(*shape):
    """With both signs. In a sum of positive terms, the errors of rounding would cancel out."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def case(name, opset=17):
    operator, x, w, rank, attributes = LAYERS[name]
    weights = {"w": normal(*w)} | ({} if operator in ("MatMul", "Einsum") else {"b": normal(16)})
    nodes = [node(operator, ["x", *weights], ["y"], name="layer", **attributes)]
    model = make_model(nodes, {"x": list(x)}, {"y": [*"abcd"[:rank]]}, weights, opset)
    return model, {"x": normal(*x)}


def in_tf32(model, feeds):
    """Run a model with the last 13 bits of each product's factors cut off."""

    def cut(array):
        return (array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)

    def rounding(operator):
        base = ops.load_op("", operator, 17)

        def run(self, x, w, *others, **attributes):
            return base._run(self, cut(x), cut(w), *others, **attributes)

        return type(operator, (base,), {"op_domain": "", "_run": run})

    kinds = [*map(rounding, {layer[0] for layer in LAYERS.values()})]
    return ReferenceEvaluator(model, new_ops=kinds).run(None, feeds)[0]


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("name", LAYERS)
def test_the_result_survives_tf32(name, opset):
    original, feeds = case(name, max(opset, 12) if "einsum" in name else opset)  # new in 12
    model = ir.from_proto(original)
    assert unround_products(model)
    onnx.checker.check_model(rewritten := ir.to_proto(model), full_check=True)
    wanted = run_onnx(original, feeds)["y"]
    assert error(run_onnx(rewritten, feeds)["y"], wanted) < 3e-6
    if name != "transposed groups":  # which ONNX's evaluator can't run
        assert error(in_tf32(original, feeds), wanted) > 3e-4
        assert error(in_tf32(rewritten, feeds), wanted) < 3e-6


def test_quantized_convolutions_are_left_alone():
    weights = {"q": np.ones((16, 16, 1), np.int8), "scale": np.float32(0.1), "last": [3]}
    nodes = [
        node("DequantizeLinear", ["q", "scale"], ["flat"]),
        node("Unsqueeze", ["flat", "last"], ["w"]),
        node("Conv", ["x", "w"], ["y"]),
    ]
    model = make_model(nodes, {"x": [2, 16, 6, 6]}, {"y": [2, 16, 6, 6]}, weights)
    assert not unround_products(ir.from_proto(model))


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "settings", "is_cut"),
    [
        ("plain", {"tf32": True}, False),
        ("plain", {"precision": "fp16"}, False),
        ("plain", {"target": "sm_75"}, False),
        *[(name, {}, True) for name in LAYERS],
    ],
)
def test_rtx_builds_the_factors_cut(cache, tmp_path, name, settings, is_cut):
    path = save(case(name)[0], tmp_path / "m.onnx")
    plan = cache.get(path, replace(EXACT, **settings)).path.read_bytes()
    assert (b"[ONNX Layer: layer/Sub]" in plan) == is_cut  # the plan lists its kernels as text


@pytest.mark.rtx
def test_a_refusal_names_the_users_own_node(cache, tmp_path):
    nodes = [node("Conv", ["x", "w"], ["y"], name="four axes")]
    weights = {"w": np.ones((2, 2, 1, 1, 1, 1), np.float32)}
    model = make_model(nodes, {"x": [1, 2, 2, 2, 2, 2]}, {"y": [1, 2, 2, 2, 2, 2]}, weights)
    with pytest.raises(BuildError, match="'four axes'") as caught:
        cache.get(save(model, tmp_path / "m.onnx"), EXACT)
    assert "/Cast" not in str(caught.value)


def recurrent(steps):
    weights = {"w": normal(1, 256, 64) / 8, "r": normal(1, 256, 64)[:, ::-1] / 8}
    nodes = [node("LSTM", ["x", "w", "r"], ["y"], name="memory", hidden_size=64)]
    model = make_model(nodes, {"x": [steps, 8, 64]}, {"y": [steps, 1, 8, 64]}, weights)
    return model, {"x": normal(steps, 8, 64)}


@pytest.mark.rtx
def test_a_recurrent_layer_is_refused_unless_it_takes_one_step(cache, tmp_path):
    assert cache.get(save(recurrent(1)[0], tmp_path / "one.onnx"), EXACT).path.exists()
    with pytest.raises(ParamsError, match=r"ignore tf32=False .* for 'memory' \(LSTM\)"):
        cache.get(save(recurrent(4)[0], tmp_path / "four.onnx"), EXACT)


@pytest.mark.rtx
def test_a_model_that_builds_only_as_it_is_is_refused(cache, tmp_path, monkeypatch, caplog):
    nodes = [node("Einsum", ["x", "w"], ["y"], equation="ik,kj->ij")]  # k is broadcast
    model = make_model(nodes, {"x": [4, 1]}, {"y": [4, 5]}, {"w": normal(8, 5)})
    with pytest.raises(ParamsError, match="whose products can't be rewritten"):
        cache.get(path := save(model, tmp_path / "m.onnx"), EXACT)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert cache.get(path).path.exists() and "ignores NVIDIA_TF32_OVERRIDE=0" in caplog.text


def test_the_report_gives_a_layer_the_time_of_cutting_its_factors():
    times = {"a/c": 1, "a/c/Sub": 1, "a/c/Concat_1_myl0_2": 1}
    kernels = attribute(times, "", {"a/c": 9, "a": 1})
    assert [kernel.layers for kernel in kernels] == [["a/c"]] * 3


def fill(trt, network, params):
    x = network.add_input("x", trt.float32, (1, 1, 4, 4))
    layer = network.add_convolution_nd(x, 1, (1, 1), weights := np.ones(1, np.float32))
    layer.name = "first"
    network.mark_output(layer.get_output(0))
    return weights


@pytest.mark.rtx
def test_a_network_that_cannot_be_rewritten_is_refused(cache):
    with pytest.raises(ParamsError, match="ignore tf32=False for the layer 'first'"):
        cache.get(NetworkFunction(fill), EXACT)


def attention():
    nodes = [
        node("MatMul", ["q", "k"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "v"], ["y"]),
    ]
    feeds = {"q": normal(1, 4, 48, 64) / 8, "k": normal(1, 4, 64, 32), "v": normal(1, 4, 32, 64)}
    inputs = {name: list(array.shape) for name, array in feeds.items()}
    return make_model(nodes, inputs, {"y": [1, 4, 48, 64]}, {}), feeds


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*LAYERS, "attention", "one step"])
def test_the_engine_has_fp32s_digits(cache, tmp_path, name):
    others = {"attention": attention(), "one step": recurrent(1)}
    model, feeds = others.get(name) or case(name)
    with cache.get(save(model, tmp_path / "m.onnx"), EXACT).load() as session:
        assert error(session.infer(feeds)["y"], run_onnx(model, feeds)["y"]) < 1e-5


@pytest.mark.gpu
def test_a_deep_network_has_them_in_every_call(cache, tmp_path):
    whole = onnx.shape_inference.infer_shapes(detector_model(-4))
    model = onnx.utils.Extractor(whole).extract_model(["images"], ["boxes", "scores"])
    wanted = run_onnx(model, feeds := {"images": normal(1, 3, 640, 640)})["scores"]
    with cache.get(save(model, tmp_path / "m.onnx"), EXACT).load() as session:
        assert max(error(session.infer(feeds)["scores"], wanted) for _ in range(50)) < 1e-4
