"""The three clocks of one simulated rank: the host, which launches kernels, the device, and the network.

On a GPU the three run side by side, so a step takes less than the sum of their work. Each clock holds the time, in
milliseconds, at which it will be done with all that it was given so far. The device's clock is the step's time, and the
other two count only where the device has to wait for them.

For example, take work that costs the host 1 ms and the device 3 ms, and then work that costs the host 5 ms and the
device 1 ms. The host's clock reads 1 and then 6. The device's reads 3, and then 6 rather than 4, since it cannot finish
before its last kernel is launched. It has spent 4 ms working and 2 ms waiting for the host.
"""

from collections import deque
from typing import Literal, NamedTuple

from optforge.tracing.cost_model import Cost

Cause = Literal["compute", "memory", "host", "network"]

_LAUNCH_QUEUE_SIZE = 1024  # CUDA makes the host wait when this many kernels are pending


class TimeSpent(NamedTuple):
    """The device's milliseconds, by what it did or waited for."""

    compute: float = 0.0  # in kernels that arithmetic bounds
    memory: float = 0.0  # in kernels that memory traffic bounds
    host: float = 0.0
    network: float = 0.0

    @property
    def total_ms(self) -> float:
        """The time of all four causes together."""
        return sum(self)

    def plus(self, other: "TimeSpent") -> "TimeSpent":
        """Adds the times, cause by cause."""
        return TimeSpent(*(own + added for own, added in zip(self, other, strict=True)))

    def minus(self, other: "TimeSpent") -> "TimeSpent":
        """Subtracts the times, cause by cause."""
        return TimeSpent(*(own - taken for own, taken in zip(self, other, strict=True)))

    def times(self, factor: float) -> "TimeSpent":
        """Multiplies each time by `factor`."""
        return TimeSpent(*(ms * factor for ms in self))


class Timelines:
    """The clocks `host`, `device` and `network`, and an account of the device's time."""

    def __init__(self, concurrent: bool) -> None:
        """Starts the clocks at zero.

        Args:
            concurrent: False for a CPU, whose cores also do the host's work and the collectives, so nothing overlaps.
        """
        self.concurrent = concurrent
        self.host = 0.0
        self.device = 0.0
        self.network = 0.0
        self._spent: dict[str, float] = TimeSpent()._asdict()
        self._launch_queue: deque[tuple[float, float]] = deque()  # when some work will be done, and its kernels
        self._pending_launches = 0.0

    def spent(self) -> TimeSpent:
        """Returns the device's time so far, by cause."""
        return TimeSpent(**self._spent)

    def work(self, cost: Cost) -> None:
        """Lets the host launch a run of operators, and the device execute them."""
        device_ms = cost.device_ms
        if self.concurrent:
            self.host += cost.host_ms
        else:
            self.host = self.device + device_ms + cost.network_ms + cost.host_ms
        self.device += device_ms
        self._spent["compute"] += cost.compute_ms
        self._spent["memory"] += cost.memory_ms
        self.wait(self.device + cost.network_ms, "network")
        self.wait(self.host, "host")

        # The host can be ahead of the device by only as many kernels as the queue holds.
        self._launch_queue.append((self.device, cost.launches))
        self._pending_launches += cost.launches
        while self._pending_launches > _LAUNCH_QUEUE_SIZE:
            done_at, launches = self._launch_queue.popleft()
            self.host = max(self.host, done_at)
            self._pending_launches -= launches

    def send(self, ms: float) -> float:
        """Starts a transfer once the work and the transfers so far are done, and returns when it will end.

        A GPU goes on working meanwhile. Pass the result to `wait` where it needs the data.
        """
        self.network = max(self.network, self.device) + ms
        if not self.concurrent:
            self.wait(self.network)
        return self.network

    def wait(self, until: float, cause: Cause = "network") -> None:
        """Holds the device until that time, if it is not yet past, and books the delay under `cause`."""
        if until > self.device:
            self._spent[cause] += until - self.device
            self.device = until
