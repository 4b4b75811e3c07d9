"""Forming torch process groups that listen only on a node's own address."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:  # A run that only calls an endpoint does not import torch.
    from torch.distributed import Store

type StoreAddress = tuple[str, int] | str
"""The host and port of a TCP store, or the path of a file store."""


def select_network_interface(host: str) -> None:
    """Make gloo and NCCL use the interface that has the address `host`, unless the user has selected one."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def create_store(host: str, path: str, timeout: float) -> tuple[Store, StoreAddress]:
    """Return a new store on `host` and its address. If `host` is the loopback address, it is the file `path`."""
    from torch.distributed import TCPStore

    if host == "127.0.0.1":  # torch's TCP store would query DNS for each peer, and a private Ray contacts nothing.
        return connect_to_store(path, timeout), path
    # By default, torch would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, duration = listener.getsockname()[1], timedelta(seconds=timeout)
    return TCPStore(host, port, is_master=True, timeout=duration, master_listen_fd=listener.detach()), (host, port)


def connect_to_store(address: StoreAddress, timeout: float) -> Store:
    from torch.distributed import FileStore, TCPStore

    duration = timedelta(seconds=timeout)
    store = FileStore(address) if isinstance(address, str) else TCPStore(*address, timeout=duration)
    store.set_timeout(duration)
    return store
