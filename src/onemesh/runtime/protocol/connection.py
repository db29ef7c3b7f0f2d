"""The upper end of the two channels to a worker or a relay: reads both, and notices when the other end is lost."""

import threading
from collections.abc import Callable

from onemesh.runtime.protocol.channel import Channel, encode
from onemesh.runtime.protocol.commands import Exit, Pace

_LATE_BEATS = 3


def beat_interval(timeout: float) -> float:
    return min(1.0, timeout / 8)


class Connection:
    def __init__(self, channel: Channel, health: Channel, timeout: float) -> None:
        self.channel, self.health = channel, health
        self.ended = threading.Event()
        self.late = False  # whether it has missed several heartbeats
        self._timeout, self._interval = timeout, beat_interval(timeout)
        self._health_ended = threading.Event()
        self._cause = self._supervisors_cause = ""  # why it ended, as it and as its supervisor say

    def listen(
        self,
        on_message: Callable[[object], None],
        on_loss: Callable[[str], None],
        on_late: Callable[[], None] = lambda: None,
        start_seconds: float | None = None,
    ) -> None:
        """Start the threads that call these. `start_seconds` takes the timeout's place until the first heartbeat."""
        self._on_message, self._on_loss, self._on_late = on_message, on_loss, on_late
        self.pace(self._interval)
        for job, args in (
            (self._read_replies, []),
            (self._watch_heartbeat, [start_seconds or self._timeout]),
        ):
            threading.Thread(target=job, args=args, name="onemesh-connection", daemon=True).start()

    def pace(self, interval: float) -> None:
        self._interval = interval
        self.tell(Pace(interval))

    def tell(self, notice: object) -> None:
        """On the health channel, where nothing waits behind commands."""
        self.health.post(encode(notice))

    def close(self) -> None:
        self.channel.close()
        self.health.close()

    def disown(self) -> None:
        self.channel.disown()
        self.health.disown()

    def _read_replies(self) -> None:
        try:
            while True:
                if type(message := self.channel.receive()) is Exit:
                    self._cause = message.text
                else:
                    self._on_message(message)
                message = None
        except ConnectionError:
            pass
        except Exception as error:
            self._cause = f"its reply could not be read ({error!r})"
        self._channel_ended(self.ended, self._health_ended)

    def _watch_heartbeat(self, limit: float) -> None:
        # Silence is counted in intervals, not by the clock, so a job that is suspended whole loses nobody.
        silence = 0.0
        try:
            while silence < limit:
                if not self.late and silence >= _LATE_BEATS * self._interval:
                    self.late = True
                    self._on_late()
                step = min(self._interval, limit - silence)
                silence += step
                if self.health.ready(step):
                    silence, limit, self.late = 0.0, self._timeout, False
                    if isinstance(message := self.health.receive(), Exit):
                        self._supervisors_cause = message.text
                    elif message is not None:
                        self._on_message(message)
            self._on_loss(f"it has not answered for {limit:g} s: it is frozen, or cannot be reached")
            return
        except ConnectionError:
            pass
        except Exception as error:
            self._cause = f"its heartbeat could not be read ({error!r})"
        self._channel_ended(self._health_ended, self.ended)

    def _channel_ended(self, own: threading.Event, other: threading.Event) -> None:
        """One of the two channels has ended. The other may yet bring the cause."""
        own.set()
        other.wait(0.5)
        self._on_loss(self._cause or self._supervisors_cause or "its process has ended")
