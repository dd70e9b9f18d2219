"""examples/train_ddp.py learns, and learns the same through rsccl as through torch's backends."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest

from harness.commands import ROOT, torchrun

EXAMPLE = ROOT / "examples" / "train_ddp.py"
PF_EXITING = 4


def _main(argv):
    return runpy.run_path(str(EXAMPLE))["main"](argv)


def _losses(me, backend):
    return _main([f"--backend={backend}", f"--device={me.device.type}", "--steps=10", "--batch=4"])


@pytest.mark.parametrize(
    ("device", "size", "reference"),
    [
        ("cpu", 2, "gloo"),
        ("cpu", 3, "gloo"),
        pytest.param("cuda", 2, "nccl", marks=pytest.mark.gpu),
        pytest.param("cuda", 4, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_losses_match_torchs_backend(ranks, device, size, reference):
    expected = ranks(size, device, None).run(_losses, reference)[0]
    assert expected[-1] < expected[0] - 1
    for losses in ranks(size, device, None).run(_losses, "rsccl"):
        assert losses == pytest.approx(expected, rel=1e-4)


def _gloo_threads_left(me):
    _losses(me, "gloo")
    names = []
    for task in Path("/proc/self/task").iterdir():
        # A thread that has been joined is listed a moment longer.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, _, fields = (task / "stat").read_text().rpartition(")")
            if "gloo" in name and not int(fields.split()[6]) & PF_EXITING:
                names.append(name)
    return names


def test_it_leaves_no_gloo_thread_to_abort_the_exit(launch):
    assert launch(2, backend=None, fresh=True).run(_gloo_threads_left) == [[], []]


def test_it_learns_a_file_under_torchrun(device, tmp_path, mps_client):
    text = tmp_path / "text"
    text.write_text("the quick brown fox jumps over the lazy dog. " * 20)
    arguments = [f"--text={text}", f"--device={device}", "--steps=25", "--batch=4"]
    output = torchrun(2, EXAMPLE, *arguments, env=mps_client).stdout
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert f"2 {device} ranks, backend rsccl" in output
    assert last < first / 5


@pytest.mark.parametrize(
    ("rank", "content", "complaint"),
    [(None, "", "torchrun"), ("0", None, "No such file"), ("0", "short", "longer than 64 bytes")],
)
def test_bad_input_is_explained(monkeypatch, capsys, tmp_path, rank, content, complaint):
    if rank is not None:
        monkeypatch.setenv("RANK", rank)
    if content is not None:
        (tmp_path / "text").write_text(content)
    with pytest.raises(SystemExit):
        _main([f"--text={tmp_path / 'text'}"])
    assert complaint in capsys.readouterr().err
