"""The controller's end of one relay, from the moment that it joins."""

from collections.abc import Callable

from onemesh.runtime.protocol.connection import Connection
from onemesh.runtime.protocol.relaying import Joined, Left, Probe


class RelayLink:
    """It keeps track of the relay's workers. All else goes to the callbacks, which the pool's tree sets."""

    def __init__(self, connection: Connection, key: str, host: str, pid: int) -> None:
        self.connection, self.key, self.host, self.pid = connection, key, host, pid
        self.on_message: Callable[[object], None] = lambda message: None
        # It is late or lost, or one of its workers is lost.
        self.on_trouble: Callable[[], None] = lambda: None
        self._left: dict[int, str] = {}
        self._cause = ""

    @property
    def lost(self) -> bool:
        return bool(self._cause)

    def cause_of_loss(self, slot: int) -> str:
        """Empty for a worker that lives."""
        return self._left.get(slot, self._cause)

    def listen(self, on_join: Callable[[Joined], None]) -> None:
        self._on_join = on_join
        self.connection.listen(self._heard, self._lose, lambda: self.on_trouble())

    def _heard(self, message: object) -> None:
        match message:
            case Probe():
                self.connection.tell(message)
            case Joined():
                self._on_join(message)
            case Left():
                self._left[message.slot] = message.cause
                self.on_trouble()
            case _:
                self.on_message(message)

    def _lose(self, cause: str) -> None:
        self._cause = self._cause or f"its relay (pid {self.pid} on {self.host}) is lost: {cause}"
        self.connection.close()
        self.on_trouble()
