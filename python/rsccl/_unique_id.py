"""Ids by which ranks meet. One names a store that its maker serves, and a prefix for keys."""

from __future__ import annotations

import functools
import os
import re
import secrets
import socket
from datetime import timedelta

import torch.distributed as dist

from rsccl._extension import native

_FORMAT = re.compile(rb"rsccl/1 (\S+) (\d{1,5}) ([0-9a-f]{32})")


@functools.cache
def _server(host: str, pid: int) -> dist.TCPStore:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def make(host: str | None) -> bytes:
    server = _server(host or native.local_address()[0], os.getpid())
    return f"rsccl/1 {server.host} {server.port} {secrets.token_hex(16)}".encode()


def open_store(unique_id: bytes, timeout: timedelta) -> dist.Store:
    found = _FORMAT.fullmatch(unique_id) if isinstance(unique_id, bytes) else None
    if found is None:
        raise ValueError("rsccl: the id did not come from this version's Communicator.unique_id()")
    host, port, prefix = (part.decode() for part in found.groups())
    return dist.PrefixStore(prefix, dist.TCPStore(host, int(port), timeout=timeout))
