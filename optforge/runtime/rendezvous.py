"""What the ranks settle in their launcher's key-value store, before they open a gloo group.

They agree on three things:

- A fresh prefix for their keys. The store outlives a restart, and ranks that read the addresses of the last attempt
  from it would try to connect to dead processes.
- The number of restarts so far. torchrun's agent does not count a restart that another node has caused.
- The network interface for gloo, if its own choice could not be reached from another machine.

Rank 0 makes up the prefix, and hands it out so that no stale key can be mistaken for an answer:

    rank 1 sets  request/1          = a random id
    rank 0 sets  answer/<that id>   = the prefix
    rank 1 sets  <prefix>/arrived/1 = its restarts, and the first node's address as it sees it
    rank 0 sets  <prefix>/everyone  = all of those, once every rank has arrived
"""

import ipaddress
import json
import socket
import time
import uuid
from dataclasses import dataclass

import psutil
import torch.distributed as dist


@dataclass(frozen=True)
class Rendezvous:
    """What the ranks have agreed on.

    Attributes:
        store: A view of the launcher's store that holds nothing from an earlier attempt.
        restarts: The highest count of restarts on any node.
        interface: The network interface that gloo should use, or None if its own choice will do.
    """

    store: dist.Store
    restarts: int
    interface: str | None


def meet(store: dist.Store, rank: int, size: int, master: str, restarts: int) -> Rendezvous:
    """Waits for all `size` ranks to call it.

    Args:
        store: The launcher's store.
        rank: This process's rank.
        size: The world size.
        master: The host name or the address of the first node.
        restarts: This node's count of restarts.
    """
    store = dist.PrefixStore("optforge", store)
    own_report = json.dumps({"restarts": restarts, "master": _address_of(master)})
    fresh_store = _host(store, size, own_report) if rank == 0 else _join(store, rank, own_report)
    reports = json.loads(fresh_store.get("everyone"))
    most_restarts = max(report["restarts"] for report in reports)
    masters = [report["master"] for report in reports]
    return Rendezvous(fresh_store, most_restarts, _interface_for_gloo([masters[rank], *masters]))


def _host(store: dist.Store, size: int, own_report: str) -> dist.Store:
    """Is rank 0's side. A request may be that of a dead rank, so it keeps answering until every rank has arrived."""
    prefix = uuid.uuid4().hex
    timeout = store.timeout  # type: ignore[attr-defined]
    deadline = time.monotonic() + timeout.total_seconds()
    fresh_store = dist.PrefixStore(prefix, store)
    fresh_store.set("arrived/0", own_report)

    missing = list(range(1, size))
    while True:
        missing = [rank for rank in missing if not fresh_store.check([f"arrived/{rank}"])]
        if not missing:
            break
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not arrive within {timeout}.")
        for rank in missing:
            if store.check([f"request/{rank}"]):
                request = store.get(f"request/{rank}").decode()
                store.set(f"answer/{request}", prefix)
        time.sleep(0.01)

    reports = [json.loads(fresh_store.get(f"arrived/{rank}")) for rank in range(size)]
    fresh_store.set("everyone", json.dumps(reports))
    return fresh_store


def _join(store: dist.Store, rank: int, own_report: str) -> dist.Store:
    """Is the side of every other rank."""
    request = uuid.uuid4().hex
    store.set(f"request/{rank}", request)
    prefix = store.get(f"answer/{request}").decode()
    fresh_store = dist.PrefixStore(prefix, store)
    fresh_store.set(f"arrived/{rank}", own_report)
    return fresh_store


def _interface_for_gloo(masters: list[str | None]) -> str | None:
    """Returns the interface that leads to the first node, or None if gloo needs no help.

    gloo listens at the address of the host's own name. Debian and Ubuntu make that 127.0.1.1, which no other machine
    can reach.

    `masters` has the first node's address as each rank sees it. It is None for a rank that sees a loopback address, as
    the ranks on that node may.
    """
    addresses = [address for address in masters if address]
    if not addresses:
        return None  # All ranks are on one machine.
    if _address_of(socket.gethostname()):
        return None
    source = _source_address(addresses[0])
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == source for entry in entries):
            return interface
    return None


def _address_of(host: str) -> str | None:
    """Returns the IP address of `host`, or None unless it has one that another machine could use."""
    try:
        *_, socket_address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return None
    address = str(socket_address[0])
    return None if ipaddress.ip_address(address).is_loopback else address


def _source_address(destination: str) -> str | None:
    """Returns this machine's address on the route to `destination`, or None if there is no route."""
    family = socket.AF_INET6 if ":" in destination else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket sends nothing. It only looks up the route.
        error_number = probe.connect_ex((destination, 1))
        return None if error_number else probe.getsockname()[0]
