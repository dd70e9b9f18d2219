"""Gives a rank a network or a /dev/shm of its own. Both need root, and end with the ranks."""

import ctypes
import os
import shutil
import socket
import subprocess

import pytest

NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x0002_0000, 0x0400_0000, 0x4000_0000


def _unshare(what):
    """It holds for the calling thread, and for the threads and processes that it starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(what) != 0:
        pytest.skip(f"cannot make a namespace: {os.strerror(ctypes.get_errno())}")


def _run(command):
    if shutil.which(command.split()[0]) is None:
        pytest.skip(f"needs {command.split()[0]}")
    subprocess.run(command.split(), check=True, timeout=30)


def _cover(directory):
    _unshare(NEW_MOUNTS)
    _run("mount --make-rprivate /")
    _run(f"mount -t tmpfs -o size=4k none {directory}")


def lose_proc(me):
    """The rank then cannot show that it shares a kernel with the others."""
    _cover("/proc")


def mount_full_dev_shm():
    _cover("/dev/shm")
    with open("/dev/shm/filler", "wb") as filler:
        filler.write(bytes(4096))


def ip(me, *commands):
    for command in commands:
        _run(f"ip {command}")


def limit_rate(me, rate):
    _run(f"tc qdisc add dev eth0 root tbf rate {rate} burst 16k latency 200ms")


def _become_a_host(me):
    _unshare(NEW_NETWORK | NEW_HOST_NAME)
    socket.sethostname(f"host{me.rank}.invalid")
    del os.environ["GLOO_SOCKET_IFNAME"]
    ip(me, "link set lo up")


def move_in(me, pid):
    """Puts the rank on the host that process `pid` has become."""
    for kind in ("net", "uts"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    del os.environ["GLOO_SOCKET_IFNAME"]


def address(rank, version):
    return f"198.18.0.{rank + 1}" if version == 4 else f"fd00:5cc1::{rank + 1}"


def wire(ranks, version=4):
    """Makes each rank a host whose name does not resolve, plugged into a switch on rank 0's."""
    ranks.run(_become_a_host)
    # With ARP on, the switch and its ports would answer for rank 0's address themselves.
    ranks.run(ip, "link add switch type bridge", "link set switch arp off up", on=[0])
    for rank, pid in enumerate(ranks.pids):
        cable = f"link add port{rank} type veth peer name eth0 netns {pid}"
        ranks.run(ip, cable, f"link set port{rank} master switch arp off up", on=[0])
        prefix = "24" if version == 4 else "64 nodad"
        own = f"address add {address(rank, version)}/{prefix} dev eth0"
        ranks.run(ip, own, "link set eth0 up", on=[rank])


def unplug(ranks, rank):
    """Drops all traffic to and from `rank`, and tells nobody."""
    ranks.run(ip, f"link set port{rank} nomaster", on=[0])
