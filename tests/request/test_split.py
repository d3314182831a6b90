"""Models that TensorRT can't take whole. The engines are real; without a GPU they aren't run."""

import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from engine_cache import (
    BuildError,
    BuildParams,
    CacheMissError,
    EngineCache,
    InputError,
    Manifest,
    ParamsError,
)
from engine_cache.builder import contest, splitting
from engine_cache.integrations.onnxruntime import InferenceSession
from engine_cache.integrations.onnxruntime import builder as background
from engine_cache.integrations.onnxruntime.parts import SplitSession
from engine_cache.internals import Internals
from engine_cache.process import launcher
from engine_cache.request import best, split
from engine_cache.runtime import session as runtime
from engine_cache.spec.key import Key
from engine_cache.spec.target import Target
from tests.support import cli, cli_json
from tests.support.split import detector, on_cpu, picker, save, stand_in_for_parts


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def assert_same(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert array.size
        np.testing.assert_allclose(actual[name], array, atol=tolerance, strict=True)


@pytest.fixture
def built(cache, monkeypatch):
    """Split a model, and return its parts with a session in which the CPU runs the engines."""
    stand_in_for_parts(monkeypatch.setattr)

    def build(model, **settings):
        parts = Internals(cache).parts(model, BuildParams(**settings), build=True)
        return parts, SplitSession(parts)

    return build


def kinds(parts):
    return "".join("T" if step["is_engine"] else "o" for step in parts.steps)


def test_a_part_sized_by_the_data_gets_a_range_and_keeps_to_it(built, cache, tmp_path):
    parts, _ = built(model := picker(tmp_path / "m.onnx"), batch=(1, 16, 32))
    assert kinds(parts) == "ToT"
    assert parts.engines[0].manifest["rows"]["verdict"] == "independent"
    assert [engine.params.tf32 for engine in parts.engines.values()] == [False, True]
    assert [parts.steps[n]["is_sized_by_data"] for n in parts.engines] == [False, True]
    (span,) = parts.engines[2].inputs[0].profiles
    assert span.min == (1, 64) and span.max[0] >= 32
    session, feeds = InferenceSession(model, cache=cache), {"x": normal(32, 64)}
    assert_same({"y": session.run(None, feeds)[0]}, on_cpu(model)(feeds))
    assert session.status().answering == "tensorrt"
    assert session.run(None, {"x": np.zeros((4, 64), np.float32)})[0].shape == (0, 64)
    assert session.status().answering == "onnxruntime" and "'rows'" in session.status().reason


def test_a_part_that_decides_sizes_keeps_tf32_if_it_must(built, tmp_path, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    parts, _ = built(picker(tmp_path / "m.onnx"), batch=(1, 16, 32))
    assert [engine.params.tf32 for engine in parts.engines.values()] == [True, True]


@pytest.mark.rtx
def test_a_node_that_would_ignore_tf32_stays_in_onnxruntime(built, tmp_path):
    text = """
    recurrent (float[4, 8, 64] x) => (float[4, 1, 8, 64] y) {
        a = MatMul(x, w1)
        b = LSTM <hidden_size = 64> (a, w, r)
        y = MatMul(b, w2)
    }"""
    weights = {"w1": (64, 64), "w": (1, 256, 64), "r": (1, 256, 64), "w2": (64, 64)}
    parts, session = built(model := save(tmp_path / "m.onnx", text, **weights), tf32=False)
    assert kinds(parts) == "ToT"
    assert_same(session.infer(feeds := {"x": normal(4, 8, 64)}), on_cpu(model)(feeds))


def test_a_part_that_is_slow_at_each_new_size_loses(built, cache, tmp_path, monkeypatch):
    """All of the timing but the GPU. Its parts are onnxruntime, which pauses at a new shape."""
    parts, _ = built(model := picker(tmp_path / "m.onnx"), batch=(1, 64, 512))
    engines, seen = iter(parts.engines.values()), set()

    def pausing(*_):
        infer = (engine := next(engines)).load().infer

        def run(feeds):
            shapes = tuple(array.shape for array in feeds.values())
            time.sleep(0 if shapes in seen else 0.5)
            seen.add(shapes)
            return infer(feeds)

        return nullcontext(SimpleNamespace(infer=run, inputs=engine.inputs, _runtime_cache=bytes))

    time_with(pausing, monkeypatch)
    timed = Internals(cache).parts(model, BuildParams(batch=(1, 64, 512)), build=True)
    assert "anew for each size" in timed.refusal


def time_with(session, monkeypatch):
    """Have splits timed in this process, with `session` for the GPU's. Returns a list of those."""
    timings = []

    def time_here(task, payload, work, **_):
        timings.append(task)
        return splitting.time_parts(payload, work)

    monkeypatch.setattr(Target, "runs_here", True)
    monkeypatch.setattr(split, "_timing_key", lambda r: Key({**r.key.parts, "device": "a GPU"}))
    monkeypatch.setattr(best, "way_of", lambda *_: {})
    monkeypatch.setattr(runtime, "Session", session)
    monkeypatch.setattr(launcher, "run_in_child", time_here)
    monkeypatch.setattr(contest, "_ROUND_CALLS", 1)
    monkeypatch.setattr(contest, "_MOST_SECONDS", 0)
    return timings


@pytest.mark.parametrize(("seconds", "answering"), [(0, "tensorrt"), (0.5, "onnxruntime")])
def test_a_timing_is_stored_and_obeyed(seconds, answering, built, cache, tmp_path, monkeypatch):
    """All of the timing but the GPU, whose part takes no time, or far too long."""
    parts, _ = built(model := detector(tmp_path / "m.onnx", width=256), batch=4)
    feeds = {"images": normal(4, 3, 128, 128)}
    outputs = {n: 0 * a for n, a in parts.engines[0].load().infer(feeds).items()}
    engine = SimpleNamespace(infer=lambda _: time.sleep(seconds) or outputs, _runtime_cache=bytes)
    timings = time_with(lambda *_: nullcontext(engine), monkeypatch)
    internals, params = Internals(cache), BuildParams(batch=4)
    assert internals.parts(model, params, build=False) is None
    for _ in range(2):
        assert internals.parts(model, params, build=True).timing
    session = InferenceSession(model, params=params, cache=cache)
    assert session.wait().answering == answering, session.status()
    assert len(timings) == 1
    monkeypatch.setattr(split, "_SECOND_TIMING_SECONDS", 0)
    for _ in range(2):
        assert internals.parts(model, params, build=True).timing
    assert len(timings) == (2 if seconds else 1)  # only a loss is timed again, and only once
    for command in (["verify"], ["ls", "--all"], ["stats"], ["prune"]):
        assert (result := cli(*command)).returncode == 0, result.stderr


def test_the_search_finds_a_node_that_no_rule_knows(built, tmp_path):
    text = """
    g (float[4, 32] x) => (float[4, 32] y) <float[2] unread = {1, 2}> {
        a = MatMul(x, w)
        b = com.microsoft.QuickGelu(a)
        size = Shape(a)
        c = Reshape(b, size)
        y = MatMul(c, w)
    }"""
    parts, session = built(model := save(tmp_path / "m.onnx", text, w=(32, 32)), precision="fp16")
    assert kinds(parts) == "ToT"
    assert [engine.params.precision for engine in parts.engines.values()] == ["fp16", "fp16"]
    assert_same(session.infer({"x": normal(4, 32)}), on_cpu(model)({"x": normal(4, 32)}))


def test_strings_and_maps_stay_in_onnxruntime(built, tmp_path):
    text = """
    g (string[n] words) => (seq(map(int64, float)) chances) {
        ids = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "b"], values_int64s = [1, 2],
                                       default_int64 = 0> (words)
        rows = Gather(table, ids)
        scores = MatMul(rows, w)
        chances = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 8]> (scores)
    }"""
    model = save(tmp_path / "m.onnx", text, table=(3, 16), w=(16, 2))
    parts, session = built(model, batch=(1, 2, 4))
    feeds = {"words": np.array(["b", "other", "a"], object)}
    assert kinds(parts) == "oTo"
    assert session.infer(feeds) == on_cpu(model)(feeds)


def test_a_model_with_no_large_part_is_refused_once(cache, tmp_path):
    text = "g (float[9] x) => (int64[1, k] y) { a = Relu(x)  y = NonZero(a) }"
    model, internals = save(tmp_path / "m.onnx", text), Internals(cache)
    assert internals.parts(model, BuildParams(), build=False) is None
    assert "no part" in internals.parts(model, BuildParams(), build=True).refusal
    assert "no part" in internals.parts(model, BuildParams(), build=False).refusal
    with pytest.raises(ParamsError, match="io_types"):
        internals.parts(model, BuildParams(io_types={"x": "fp16"}), build=True)
    with pytest.raises(ParamsError, match="no layer matches"):
        internals.parts(model, BuildParams(layer_precisions={"absent": "fp16"}), build=True)


@pytest.mark.rtx
def test_a_broken_installation_is_not_remembered(cache, tmp_path, monkeypatch):
    (tmp_path / "tensorrt_rtx_bindings.py").write_text("raise ImportError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    model, internals = detector(tmp_path / "m.onnx"), Internals(cache)
    with pytest.raises(BuildError, match="it is broken"):
        internals.parts(model, BuildParams(), build=True)
    assert internals.parts(model, BuildParams(), build=False) is None


@pytest.mark.rtx
def test_check_shows_the_split(cache, tmp_path):
    shown = cli("check", detector(tmp_path / "m.onnx")).stdout.partition("would split it")[2]
    engine, rest = shown.splitlines()[2:]
    assert engine.split()[0] == "TensorRT" and "images" in engine
    assert rest.split()[0] == "onnxruntime" and rest.endswith("rows, confidence")
    assert cache.stats().size == 0


RESTART = """
import sys
from engine_cache import BuildParams, EngineCache
from engine_cache.internals import Internals

internals = Internals(EngineCache(sys.argv[1], lookup_only=True))
(params,) = internals.prepared(sys.argv[2], BuildParams())
parts = internals.parts(sys.argv[2], params, build=False)
assert params.batch == (1, 1, 2) and parts.engines[0].path.exists() and parts.models()[1]
assert not {"onnx", "onnx_ir", "tensorrt_rtx"} & set(sys.modules)
"""


@pytest.mark.rtx
def test_a_bundle_brings_a_split_to_a_lookup_only_server(cache, tmp_path):
    model, manifest = detector(tmp_path / "m.onnx"), tmp_path / "engines.toml"
    manifest.write_text('[engines.m]\nmodel = "m.onnx"\nbatch = [1, 1, 2]\nsplit = true\n')

    def status(*flags):
        return cli_json("warm", manifest, *flags)["engines"][0]["status"]

    assert [status(), status(), status("--check")] == ["built", "cached", "cached"]
    bundle, server = tmp_path / "bundle", tmp_path / "server"
    assert cli("pack", manifest, "-o", bundle).returncode == 0
    assert cli("unpack", bundle, "--cache-dir", server).returncode == 0
    subprocess.run([sys.executable, "-c", RESTART, server, model], check=True)

    internals, params = Internals(cache), BuildParams(batch=(1, 1, 2))
    assert internals.prepared(model, BuildParams(precision="fp16")) == []
    shutil.rmtree(internals.parts(model, params, build=False).engines[0].path.parent)
    assert internals.parts(model, params, build=False) is None
    assert internals.parts(model, params, build=True).engines[0].path.exists()
    detector(model, threshold=0.8)
    assert Internals(EngineCache(server)).parts(model, params, build=False) is None


@pytest.mark.rtx
def test_a_lock_leads_to_a_split_or_a_whole_engine_with_no_model(cache, tmp_path, monkeypatch):
    models = detector(tmp_path / "m.onnx"), tmp_path / "whole.onnx"
    save(models[1], "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    tables = 'm]\nmodel = "m.onnx"\nbatch = 1', 'whole]\nmodel = "whole.onnx"'
    (tmp_path / "engines.toml").write_text("".join(f"[engines.{t}\nsplit = true\n" for t in tables))
    monkeypatch.chdir(tmp_path)
    for command in (["lock"], ["warm"], ["pack", "-o", "bundle"]):
        assert (result := cli(*command)).returncode == 0, result.stderr
    assert [name["state"] for name in cli_json("ls")["names"]] == ["split", "present"]
    assert "cached in parts" in cli("why", "m").stdout
    assert "cached as a split model" in cli("inspect", "m").stderr

    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "server"))
    assert cli("unpack", "bundle").returncode == 0
    monkeypatch.setenv("ENGINE_CACHE_LOOKUP_ONLY", "1")
    detector(models[0], threshold=0.8)
    assert "m.onnx changed" in cli("warm", "--json").stdout
    for model in models:
        model.unlink()
    for flags in ([], ["--check"]):
        found = [(e["status"], e.get("runs_in")) for e in cli_json("warm", *flags)["engines"]]
        assert found == [("cached", "parts"), ("cached", None)]
    with pytest.raises(CacheMissError, match="cached in parts"):
        Manifest().get("m")


@pytest.mark.rtx
def test_silero_gets_an_engine_for_one_sample_rate(built, data):
    model, shapes = data / "onnx" / "silero_vad.onnx", {"input": (1, 576), "state": (2, 1, 128)}
    parts, split_session = built(model, shapes=shapes)
    assert "T" in kinds(parts) and parts.assumed == {"sr": 16000}
    feeds = {name: normal(*shape) for name, shape in shapes.items()} | {"sr": np.array(16000)}
    assert_same(split_session.infer(feeds), on_cpu(model)(feeds))
    with pytest.raises(InputError, match="'sr' is 16000"):
        split_session.infer(feeds | {"sr": np.array(8000)})


def test_the_branch_that_has_no_engine_is_answered_by_onnxruntime(built, cache, tmp_path):
    text = """
    g (float[4, 32] x, bool plain) => (float[4, 32] y) {
        y = If(plain) <
            then_branch = yes () => (float[4, 32] a) { a = MatMul(x, w) },
            else_branch = no () => (float[4, 32] b) { b = com.microsoft.QuickGelu(x) }>
    }"""
    built(model := save(tmp_path / "m.onnx", text, w=(32, 32)))
    session = InferenceSession(model, cache=cache)
    assert "if 'plain' is True" in session.wait().reason
    for plain, answering in ((True, "tensorrt"), (False, "onnxruntime"), (True, "tensorrt")):
        feeds = {"x": normal(4, 32), "plain": np.array(plain)}
        assert_same({"y": session.run(None, feeds)[0]}, on_cpu(model)(feeds))
        assert session.status().answering == answering
    assert "calls in which 'plain' is True" in cli("check", model).stdout


@pytest.mark.rtx
def test_a_reason_against_both_the_model_and_its_part_is_said_once(cache, tmp_path):
    text = """
    g (float[4, 32] x, int64[1] axes) => (float[a, b] y) {
        most = ReduceMax <keepdims = 0> (x)
        yes = Cast <to = 9> (most)
        y = If(yes) <
            then_branch = one () => (float[a, b] c) { p = MatMul(x, w)  c = ReduceSum(p, axes) },
            else_branch = other () => (float[a, b] d) { d = Relu(x) }>
    }"""
    with pytest.raises(BuildError, match="no part") as raised:
        background._build(cache, save(tmp_path / "m.onnx", text, w=(32, 32)), [BuildParams()])
    assert str(raised.value).count("can't build") == 1


@pytest.mark.gpu
@pytest.mark.rtx
def test_a_detector_gives_onnxruntimes_boxes(cache, tmp_path):
    model, params = detector(tmp_path / "m.onnx", width=256), BuildParams(batch=(1, 4, 4))
    with pytest.raises(BuildError):
        cache.get(model, params)
    feeds = {"images": normal(2, 3, 128, 128)}
    rows, _ = InferenceSession(model, params=params, cache=cache, strict=True).run(None, feeds)
    assert Internals(cache).parts(model, params, build=False).timing
    ours, theirs = ({*map(tuple, each)} for each in (rows, on_cpu(model)(feeds)["rows"]))
    assert len(ours & theirs) >= 0.9 * len(ours | theirs) > 0  # a score may be on the threshold


@pytest.mark.gpu
def test_a_split_that_is_slower_is_not_kept(cache, tmp_path):
    model, params = picker(tmp_path / "m.onnx"), BuildParams(batch=(1, 4, 32))
    parts = Internals(cache).parts(model, params, build=True)
    assert "whole in onnxruntime" in parts.refusal
    assert Internals(cache).parts(model, params, build=False).refusal == parts.refusal
    session, feeds = SplitSession(replace(parts, timing=None)), {"x": normal(20, 64)}
    assert_same(session.infer(feeds), on_cpu(model)(feeds), tolerance=1e-2)
    with pytest.raises(InputError):
        session.infer({"x": np.zeros((4, 64), np.float32)})
