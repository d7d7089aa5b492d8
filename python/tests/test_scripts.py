"""Whole scripts with known answers. Each runs in a fork of this process, which has done the slow imports.

The scripts are model-written, and their answers model-labelled.
"""

import fnmatch
import gc
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

import pytest
from gradzoo import _launch
from gradzoo._job import Job
from gradzoo._process import Process

SCRIPTS = Path(__file__).parent / "scripts"
EXPECTED = json.loads((SCRIPTS / "expected.json").read_text())
# Each fault's verdicts, and words that its fix must have.
FAULTS = {
    "broken-tie": ({"broken-tie"}, "tie them again"),
    "checkpoint-cut": ({"no-gradient"}, "pass `use_reentrant=False` to `checkpoint`"),
    "frozen-drift": ({"frozen-moved"}, "weight_decay=0"),
    "graph-cut": ({"no-gradient"}, "run them with gradients on"),
    "not-applied": ({"not-applied"}, "call `zero_grad()` before `backward()`"),
    "not-in-optimizer": ({"not-applied"}, "make the optimizer last"),
    "partial-gradient": ({"partly-trained"}, "use every part"),
    "replica-drift": ({"replica-drift"}, "call the wrapper"),
    "rounded-away": ({"rounded-away"}, "torch.float32"),
    "scaler-skips": ({"non-finite"}, "detect_anomaly"),
    "unused-branch": ({"no-gradient"}, "keep their result in the graph"),
    "zero-lr": ({"not-applied"}, "scheduler.step()"),
}
SOUND = [[name] for name in EXPECTED if name.startswith("sound/")]
SOUND += [[f"faults/{name}.py", "--repaired"] for name in FAULTS]


@pytest.fixture(scope="module")
def imports():
    from diffusers import UNet2DConditionModel  # noqa: F401
    from peft import LoraConfig  # noqa: F401
    from transformers import CLIPTextModel, Trainer  # noqa: F401

    # The forks then do not copy all that the imports have made.
    gc.freeze()
    yield
    gc.unfreeze()


def train(job, script, arguments):
    sys.argv = [script, *arguments]
    Process(job)
    runpy.run_path(script, run_name="__main__")


@pytest.fixture
def watched(imports, command, tmp_path):
    def run(name, *arguments):
        script = str(SCRIPTS / name)
        if "replica" in name:
            result = command("watch", "--json", "r.json", "--", sys.executable, script, *arguments)
            assert "exited with" not in result.stderr, result.stderr
            return result.report["cells"], result.stdout
        job = Job(str(tmp_path), [], [], None, False, None)
        process = multiprocessing.get_context("fork").Process(target=train, args=(job, script, arguments))
        process.start()
        process.join()
        assert process.exitcode == 0
        report = _launch.collect(job)
        report.save_json(tmp_path / "r.json")
        return json.loads((tmp_path / "r.json").read_text())["cells"], report.text(False)

    return run


def test_every_script_is_run():
    listed = {f"faults/{name}.py" for name in FAULTS} | {line[0] for line in SOUND}
    assert listed == set(EXPECTED) == {path.relative_to(SCRIPTS).as_posix() for path in SCRIPTS.glob("*/*.py")}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_exactly_its_tensors(watched, name):
    [cell], text = watched(f"faults/{name}.py")
    expected, (kinds, fix) = EXPECTED[f"faults/{name}.py"], FAULTS[name]
    failed = [param for finding in cell["findings"] for param in finding["params"]]
    assert all(any(fnmatch.fnmatch(param, glob) for glob in expected["parameters"]) for param in failed), text
    assert len(failed) == expected["count"], text
    assert {finding["kind"] for finding in cell["findings"]} == kinds, text
    assert fix in text, text


@pytest.mark.parametrize("line", SOUND, ids=lambda line: line[0])
def test_a_sound_script_passes(watched, line):
    [cell], text = watched(*line)
    assert cell["status"] == "pass", text
    assert cell["updated"] >= 0.9 * cell["trainable"], text
