import re

import torch

from harness.commands import ROOT, python
from rsccl._doctor import SETTINGS


def _doctor(*args, **env):
    return python(
        "-m", "rsccl", "doctor", *args, env={"MASTER_ADDR": "127.0.0.1", **env}, check=False
    )


def test_a_sound_machine_passes_on_shared_memory_and_tcp():
    finished = _doctor()
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for phrase in (torch.__version__, "127.0.0.1 on lo, because", "shared memory (", "TCP from"):
        assert phrase in finished.stdout


def test_bad_settings_are_named_with_their_remedies(tmp_path):
    (tmp_path / "file").touch()
    finished = _doctor(
        "--no-self-test",
        RSCCL_SOCKET_IFNAME="nosuch0",
        RSCCL_HOSTID="a",
        RSCCL_REPLACE="mpi",
        RSCCL_NETWORK_TRANSPORT="tpc",
        RSCCL_TRACE_DIR=str(tmp_path / "file/traces"),
    )
    assert finished.returncode == 1 and "5 problems found" in finished.stdout
    for phrase in (
        "lo (127.0.0.1)",
        "rename it to RSCCL_HOST_ID",
        "use nccl, gloo",
        "RSCCL_NETWORK_TRANSPORT=tpc is not valid; use one of auto, nccl, tcp",
        "cannot write",
    ):
        assert phrase in finished.stdout
    assert "would move over" not in finished.stdout


def test_it_says_what_would_carry_cuda_tensors_between_hosts():
    sockets = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "RSCCL_SOCKET_IFNAME": "lo"}
    for settings, path in [
        (sockets, "rsccl's TCP link, because NCCL would use its sockets"),
        ({**sockets, "NCCL_NET": "IB"}, "NCCL, because NCCL_NET=IB is set"),
        ({"NCCL_NET": "IB", "RSCCL_NETWORK_TRANSPORT": "TCP"}, "TCP link, because RSCCL_NETWORK_"),
    ]:
        assert path in _doctor("--no-self-test", **settings).stdout


def test_an_extension_that_does_not_load_is_a_finding_and_no_crash():
    finished = _doctor(RSCCL_LOG="loud")
    assert finished.returncode == 1 and finished.stderr == ""
    assert "PROBLEM: RSCCL_LOG=loud is not valid; use one of off, " in finished.stdout


def test_it_knows_the_settings_that_the_manual_lists():
    assert set(re.findall(r"RSCCL_\w+", (ROOT / "docs/settings.md").read_text())) == set(SETTINGS)
