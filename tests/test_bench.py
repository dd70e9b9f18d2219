"""`rsccl bench`: its checks, its arithmetic and its output. No test here judges a timing."""

import json
import statistics
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch.distributed as dist

from harness.commands import python, torchrun
from rsccl._bench.arguments import parse_sizes
from rsccl._bench.operations import OPERATIONS
from rsccl._cli import main

QUICK = ["bench", "--repeats=3", "--seconds=0.001"]


def test_every_operation_is_checked_and_timed(device, tmp_path, mps_client):
    path = tmp_path / "results.json"
    size = 3 if device == "cpu" else 2
    request = [f"--device={device}", f"--ranks={size}", "--ops=all", "--modes=all", "--sizes=3K"]
    table = python("-m", "rsccl", *QUICK, *request, f"--json={path}", env=mps_client).stdout
    report = json.loads(path.read_text())
    rows = report["results"]

    assert (report["version"], report["setup"]["ranks"]) == (1, size)
    assert [row["status"] for row in rows] == ["ok"] * (len(OPERATIONS) * 2 * 2)
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        assert (ours["backend"], theirs["backend"]) in [("rsccl", "gloo"), ("rsccl", "nccl")]
        assert ours["latency_us"] == statistics.median(ours["latency_us_by_turn"])
        assert theirs["latency_ratio"] == theirs["latency_us"] / ours["latency_us"]
        assert theirs["host_ratio"] == theirs["host_us"] / ours["host_us"]
        assert f"{ours['op']}, float32, {ours['mode']}" in table
        assert f"{theirs['latency_us']:,.2f}" in table
    bus_bytes = 3072 * 2 * (size - 1) / size
    assert rows[0]["bus_gb_per_s"] == pytest.approx(bus_bytes / rows[0]["latency_us"] / 1000)


def test_torchs_fake_backend_gives_the_floor_on_one_rank():
    request = ["--device=cpu", "--ranks=1", "--sizes=1K", "--backends=rsccl,fake", "--json=-"]
    rows = json.loads(python("-m", "rsccl", *QUICK, *request).stdout)["results"]
    assert [(row["backend"], row["status"]) for row in rows] == [("rsccl", "ok"), ("fake", "ok")]


def test_it_runs_under_torchrun():
    request = ["--device=cpu", "--sizes=2", "--dtypes=all", "--backends=rsccl", "--json=-"]
    rows = json.loads(torchrun(2, "-m", "rsccl", *QUICK, *request).stdout)["results"]
    assert {row["status"] for row in rows} == {"ok"}
    assert {(row["dtype"], row["bytes"]) for row in rows} >= {("float64", 8), ("uint8", 2)}


def _bench_a_broken_broadcast(me, path, error):
    real = dist.broadcast

    def broken(tensor, *args, **kwargs):
        if error:
            raise RuntimeError(error)
        real(tensor, *args, **kwargs)
        tensor[-1] += me.rank

    with mock.patch.object(dist, "broadcast", broken):
        return main([*QUICK, "--device=cpu", "--ops=broadcast", "--sizes=8K", f"--json={path}"])


@pytest.mark.parametrize(
    ("error", "verdict"), [(None, ["wrong", "rank 1's output"]), ("no", ["refused", "no"])]
)
def test_a_bad_result_gets_no_timing_and_fails_the_run(ranks, tmp_path, error, verdict):
    path = tmp_path / "results.json"
    assert ranks(2, backend=None).run(_bench_a_broken_broadcast, path, error) == [1, 1]
    row = json.loads(path.read_text())["results"][0]
    assert [row["status"], row["detail"], row["latency_us"]] == [*verdict, None]


def test_sizes_take_units_and_ranges():
    assert parse_sizes("7,1KiB:20k,25M") == [7, 1024, 4096, 16384, 20480, 25 << 20]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--sizes=0", "not a size"),
        ("--sizes=1M:1K", "ends before it starts"),
        ("--ops=allreduce", "not one of all_reduce,"),
        ("--ranks=0", "above zero"),
        ("--seconds=nan", "above zero"),
        ("--backends=rscl", "no backend named 'rscl'"),
        ("--backends=nccl", "nccl needs --device cuda"),
        ("--mps", "--mps needs --device cuda"),
        ("--ranks=1 --ops=send_recv", "needs two ranks"),
        ("--json=/no/such/folder/out.json", "cannot write"),
        ("--plot=/no/such/folder/out.svg", "cannot write"),
        ("--plot=out.txt", "ending in .svg"),
        ("--plot=out.svg --ops=barrier", "barrier has no size"),
    ],
)
def test_a_bad_request_is_refused_before_ranks_start(capsys, arguments, complaint):
    with pytest.raises(SystemExit) as refusal:
        raise SystemExit(main(["bench", "--device=cpu", *arguments.split()]))
    assert refusal.value.code == 2
    assert complaint in capsys.readouterr().err


def test_the_plot_has_a_panel_for_each_call_and_a_line_for_each_backend(tmp_path):
    path = tmp_path / "latency.svg"
    request = ["--device=cpu", "--ops=all_reduce,broadcast,barrier", "--sizes=4K,1K"]
    python("-m", "rsccl", *QUICK, *request, f"--plot={path}")
    labels = [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]

    titles = [label for label in labels if label and "float32" in label]
    assert titles == ["all_reduce, float32, blocking", "broadcast, float32, blocking"]
    assert [labels.count(label) for label in ("rsccl", "gloo", "1 KiB", "4 KiB")] == [2] * 4
