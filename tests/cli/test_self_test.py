"""`doctor --self-test`."""

import json
import os
import socket

import numpy as np
import onnx
import pytest

from engine_cache.cli import self_test
from engine_cache.graph.specimens import SPECIMENS, exact_outputs
from engine_cache.process import machine
from engine_cache.spec.precisions import PRECISIONS
from tests.support import cli, run_onnx


def test_the_table_has_every_precision_and_nothing_private(cache, tmp_path):
    if machine.gpus().devices:
        pytest.skip("is about a machine with no GPU")
    result = cli("doctor", "--self-test", "--cache-dir", "/proc/private-name")
    rows = {tuple(line.split()[:3]) for line in result.stdout.splitlines()}
    assert {("encoder", precision, "built") for precision in PRECISIONS} <= rows
    assert ("convnet", "fp16", "built") in rows
    assert ("cache", "folder", "failed") in rows and result.returncode == 1
    assert "not run" in result.stdout
    assert "private-name" not in result.stdout + result.stderr and "/" not in result.stdout


@pytest.mark.gpu
def test_the_engines_are_run_and_timed_on_a_gpu(cache):
    report = json.loads(cli("doctor", "--self-test", "--json").stdout)
    rows = {(row["model"], row["precision"]): row for row in report["self_test"]}
    for case in [(model, precision) for model in SPECIMENS for precision in ("fp32", "fp16")]:
        assert rows[case]["result"] == "passed", rows[case]
        assert rows[case]["latency_ms"] > 0 and rows[case]["error"] > 0
    assert all(row["notes"] for row in rows.values() if row["result"] != "passed")
    assert not any(cache.stats().entries.values())


@pytest.mark.parametrize(
    ("error", "result"), [(0.01, "passed"), (0.5, "failed"), (np.nan, "failed")]
)
def test_a_row_fails_when_the_engine_is_off(monkeypatch, tmp_path, error, result):
    SPECIMENS["convnet"].write(tmp_path / "convnet.onnx")
    monkeypatch.setattr(self_test, "run_in_child", lambda *_, **__: {"error": error})
    self_test._run(outcome := self_test.Outcome("convnet", "fp32"), tmp_path, None)
    assert (outcome.result, bool(outcome.notes)) == (result, result == "failed")


@pytest.mark.parametrize("name", SPECIMENS)
def test_the_reference_agrees_with_onnxruntime(tmp_path, name):
    (specimen := SPECIMENS[name]).write(path := tmp_path / "model.onnx")
    inputs = specimen.inputs(np.random.default_rng(0), specimen.shapes[1])
    expected = run_onnx(onnx.load(path), inputs)
    for output, array in exact_outputs(path, inputs).items():
        np.testing.assert_allclose(array, expected[output], atol=1e-4)


def test_a_note_loses_its_paths_and_the_host_name():
    home, host = os.path.expanduser("~"), socket.gethostname()  # noqa: PTH111
    text = f"Can't read '{home}/a.so' in /my scratch/x (/opt/b.so)\non {host}: see I/O."
    assert self_test.anonymous(text, "/my scratch") == (
        "Can't read '<path>' in <path> (<path>) on <host>: see I/O."
    )
