"""Tells a rank that is stuck in a collective that another has taken a different path, and frees it.

A rank that leaves the agreed path writes its turn to the ranks' key-value store and waits for the others' turns. Those
that leave it too write theirs. Those that kept to it are waiting for a collective by then, so a thread answers for
them. The thread looks at the store only after a second without a turn, so a steady step sends nothing.
"""

import atexit
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from optforge.runtime import private
from optforge.runtime.world import World

_WATCH_S, _ASK_S = 1.0, 0.005

Turns = dict[int, tuple[int, int]]  # by rank


class SideChannel:
    def __init__(self, world: World) -> None:
        self._world = world
        self._store: Any = dist.PrefixStore(world.broadcast(uuid.uuid4().hex), private.default_store())
        self._round = self._count = 0
        self._unconfirmed: tuple[int, int, tuple[int, int]] | None = None  # one value, since two threads read it
        self.found: Turns = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="optforge-side-channel", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def note(self, turn: tuple[int, int]) -> None:
        """This rank takes the usual turn without asking."""
        self._count += 1
        self._unconfirmed = self._round, self._count, turn

    def rest(self) -> None:
        """All ranks have met, so none has left the path so far."""
        self._unconfirmed = None

    def ask(self, turn: tuple[int, int]) -> Turns:
        """This rank leaves the path. Returns nothing if all others leave it at the same place, and else their turns."""
        self._count += 1
        self._unconfirmed = None
        self._report(self._round, self._count, turn)
        deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while time.monotonic() < deadline:
            reports = self._reports(self._round)
            if len({count for count, _ in reports.values()}) > 1 or self._store.check([f"{self._round}/kept"]):
                with self._lock:
                    return self._give_up(self._reports(self._round))
            if len(reports) == self._world.size:
                self._round += 1
                return {}
            time.sleep(_ASK_S)
        raise TimeoutError("This rank took a new path through the model, and the others never got that far.")

    def conflict(self) -> Turns:
        """The ranks' turns, if another has left the path at a place that this one has passed."""
        with self._lock, suppress(dist.DistError):  # the store may have gone with the rank that served it
            if not self.found and (unconfirmed := self._unconfirmed):
                number, passed, turn = unconfirmed
                if any(count <= passed for count, _ in self._reports(number).values()):
                    self._report(number, passed, turn)
                    self._store.set(f"{number}/kept", "")
                    self._give_up(self._reports(number))
        return self.found

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        seen = None
        while not self._closed.wait(_WATCH_S):
            if self._unconfirmed is seen and self.conflict():
                return
            seen = self._unconfirmed

    def _report(self, number: int, count: int, turn: tuple[int, int]) -> None:
        self._store.append(str(number), f"{self._world.rank} {count} {int(turn[0])} {turn[1]}\n")

    def _reports(self, number: int) -> dict[int, tuple[int, tuple[int, int]]]:
        text = self._store.get(str(number)).decode() if self._store.check([str(number)]) else ""
        rows = (map(int, line.split()) for line in text.splitlines())
        return {rank: (count, (action, unit)) for rank, count, action, unit in rows}

    def _give_up(self, reports: dict[int, tuple[int, tuple[int, int]]]) -> Turns:
        """A collective that only some ranks have started can never end, so the groups are of no further use."""
        self.found = {rank: turn for rank, (_, turn) in reports.items()}
        private.abort_process_groups()
        return self.found
