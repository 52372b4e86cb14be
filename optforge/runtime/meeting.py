"""What the ranks settle in their launcher's store, before they open a gloo group."""

import ipaddress
import json
import socket
import time
import uuid
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist


@dataclass(frozen=True)
class Meeting:
    store: Any  # holds nothing from an earlier attempt
    restarts: int
    interface: str | None  # for gloo, where its own choice would be unreachable


def meet(store: Any, rank: int, size: int, master: str, restarts: int) -> Meeting:
    """`restarts` is this node's count. An agent does not count a restart that another node has caused."""
    store = dist.PrefixStore("optforge", store)
    own = json.dumps([restarts, _address_of(master)])
    fresh = _host(store, size, own) if rank == 0 else _join(store, rank, own)
    counts, masters = zip(*json.loads(fresh.get("everyone")), strict=True)
    return Meeting(fresh, max(counts), _interface_for_gloo([masters[rank], *masters]))


def _host(store: Any, size: int, own: str) -> Any:
    """The agent's store outlives a restart, so a request may be a dead rank's. Answers until all have arrived."""
    prefix, deadline = uuid.uuid4().hex, time.monotonic() + store.timeout.total_seconds()
    fresh, missing = dist.PrefixStore(prefix, store), list(range(1, size))
    fresh.set("arrived/0", own)
    while missing := [rank for rank in missing if not fresh.check([f"arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not arrive within {store.timeout}.")
        for rank in missing:
            if store.check([f"request/{rank}"]):
                store.set(f"answer/{store.get(f'request/{rank}').decode()}", prefix)
        time.sleep(0.01)
    fresh.set("everyone", json.dumps([json.loads(fresh.get(f"arrived/{rank}")) for rank in range(size)]))
    return fresh


def _join(store: Any, rank: int, own: str) -> Any:
    request = uuid.uuid4().hex
    store.set(f"request/{rank}", request)
    fresh = dist.PrefixStore(store.get(f"answer/{request}").decode(), store)
    fresh.set(f"arrived/{rank}", own)
    return fresh


def _interface_for_gloo(masters: list[str | None]) -> str | None:
    """gloo listens at the address of the host's name, which Debian and Ubuntu make 127.0.1.1.

    `masters` is the first node's address as each rank sees it. On that node it may be a loopback address too.
    """
    master = next(filter(None, masters), None)
    if master is None or _address_of(socket.gethostname()):
        return None
    source = _source_address(master)
    return next((name for name, own in psutil.net_if_addrs().items() if source in {a.address for a in own}), None)


def _address_of(host: str) -> str | None:
    """None unless another machine could use it."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address


def _source_address(destination: str) -> str | None:
    with socket.socket(socket.AF_INET6 if ":" in destination else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only looks up the route.
        return None if probe.connect_ex((destination, 1)) else probe.getsockname()[0]
