"""The clocks of one rank: the host, which queues work, the device, and the network."""

from collections import Counter, deque

from optforge.tracing.cost_model import Cost

_QUEUE_LAUNCHES = 1024  # the host waits when this many are pending


class Timelines:
    def __init__(self, concurrent: bool) -> None:
        """A CPU is not `concurrent`: its cores do the host's work and the collectives too."""
        self.concurrent = concurrent
        self.host = self.device = self.network = 0.0
        self.spent: Counter[str] = Counter()  # the device's time, by what it did or waited for
        self._queued: deque[tuple[float, float]] = deque()
        self._pending = 0.0

    def work(self, cost: Cost) -> None:
        self.host = (self.host if self.concurrent else self.device + cost.device_ms + cost.network_ms) + cost.host_ms
        self.device += cost.device_ms
        self.spent["compute"] += cost.compute_ms  # type: ignore[assignment]
        self.spent["memory"] += cost.memory_ms  # type: ignore[assignment]
        self.wait(self.device + cost.network_ms)
        self.wait(self.host, "host")
        self._queued.append((self.device, cost.launches))
        self._pending += cost.launches
        while self._pending > _QUEUE_LAUNCHES:
            done, launches = self._queued.popleft()
            self.host, self._pending = max(self.host, done), self._pending - launches

    def send(self, ms: float) -> float:
        """Starts a transfer once the work so far is done, and returns when it will end."""
        self.network = max(self.network, self.device) + ms
        if not self.concurrent:
            self.wait(self.network)
        return self.network

    def wait(self, until: float, cause: str = "network") -> None:
        if until > self.device:
            self.spent[cause] += until - self.device  # type: ignore[assignment]
            self.device = until
