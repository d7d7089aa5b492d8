"""`python -m gradzoo`, as a subprocess."""

import sys
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from safetensors.torch import save_file

SCRIPT = """
import os, sys, torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"used": nn.Linear(4, 4), "unused": nn.Linear(4, 4).requires_grad_("faulty" in sys.argv)})
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]))
    model["used"] = nn.parallel.DistributedDataParallel(model["used"])
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    optimizer.zero_grad()
    model["used"](torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    print("done", step + 1)
if "RANK" in os.environ:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
if "killed" in sys.argv:
    os._exit(0)
sys.exit(3 if "exits" in sys.argv else 0)
"""


@pytest.fixture
def watch(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda options, arguments="": command(
        "watch", "--json", "r.json", *options.split(), "--", sys.executable, "train.py", *arguments.split()
    )


def test_a_finding_is_printed_on_the_way_and_in_every_form(watch, tmp_path):
    result = watch("--junit r.xml --html r.html", "faulty")
    assert result.returncode == 1 and "done 100" in result.stdout
    assert "after step 64:\nFAIL  train.py" in result.stderr and "their layer is not called" in result.stdout
    assert result.report["cells"][0]["findings"][0]["params"] == ["unused.weight", "unused.bias"]
    assert ElementTree.parse(tmp_path / "r.xml").find(".//failure").get("type") == "no-gradient"
    assert "no-gradient" in (tmp_path / "r.html").read_text()


def test_stop_ends_the_run_at_the_first_finding(watch):
    result = watch("--stop --patience 10", "faulty")
    assert result.returncode == 1 and "done 9\n" in result.stdout and "done 11" not in result.stdout


def test_steps_ends_the_run_with_a_verdict(watch):
    result = watch("--steps 5")
    assert result.returncode == 0 and "done 4\n" in result.stdout and "done 6" not in result.stdout
    assert "2 of 2 tensors updated" in result.stdout


def test_a_pass_keeps_the_status_of_the_script(watch):
    assert watch("", "exits").returncode == 3


def test_a_process_that_is_killed_does_not_pass(watch):
    result = watch("", "killed")
    assert result.returncode == 1 and "ended before its run was judged" in result.stdout


def test_the_ranks_of_torchrun_are_one_cell(watch, command, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = command("watch", "--json", "r.json", "--", *launcher, "--nproc-per-node", 2, "train.py")
    assert result.returncode == 0 and len(result.report["cells"]) == 1, result.stderr
    assert "whether the ranks" not in result.stdout


def test_a_command_that_trains_nothing_keeps_its_own_sitecustomize(command, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("WORD = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    code = "import sitecustomize, sys; print(sitecustomize.WORD, 'torch' in sys.modules)"
    result = command("watch", "--", sys.executable, "-c", code)
    assert result.returncode == 1 and result.stdout.startswith("mine False\nINCONCLUSIVE")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("watch", "expected a command"),
        ("watch -- no-such-program", "`no-such-program`: expected a program"),
        ("watch --expect [ -- touch ran", "not a valid pattern"),
        ("watch --exempt masked -- touch ran", "expected KIND=PATTERN"),
        ("watch --steps 0 -- touch ran", "above 0"),
        ("watch --json nowhere/r.json -- touch ran", "nowhere/r.json"),
        ("watch --json train.py -- touch ran train.py", "one of this command's inputs"),
        ("audit nothing.safetensors", "nothing.safetensors"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(watch, command, tmp_path, arguments, words):
    result = command(*arguments.split())
    assert result.returncode == 2 and words in result.stderr and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("size", "status"), [(0.01, 0), (0.0, 1)])
def test_audit(command, tmp_path, size, status):
    factors = {"q.lora_A.weight": torch.randn(4, 16), "q.lora_B.weight": size * torch.randn(16, 4)}
    save_file(factors, tmp_path / "lora.safetensors")
    result = command("audit", "lora.safetensors", "--json", "r.json")
    assert result.returncode == status and ("zero-up" in result.stdout) == bool(status)
    assert result.report["status"] == ["pass", "fail"][status]
