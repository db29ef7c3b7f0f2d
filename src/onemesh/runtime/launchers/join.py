"""The launcher for workers that Slurm, mpirun or the user starts."""

from onemesh.runtime.launchers.control_port import Lobby
from onemesh.runtime.launchers.launcher import Arrival


class JoinLauncher:
    """Others start the workers, with `onemesh worker`. Those beyond the first `expected` are spares."""

    def __init__(self, lobby: Lobby, patience: float) -> None:
        self._lobby, self._patience = lobby, patience
        self._first = True
        self.stop, self.disown = lobby.close, lobby.disown

    def start(self, count: int, running: int) -> list[Arrival]:
        first, self._first = self._first, False
        if not first and (spares := self._lobby.present()) < count:
            raise ValueError(
                f"The mesh needs {count} more of the workers than the {running} that run, and {spares} more "
                f"have joined. Make it smaller, or start them with `onemesh worker {self._lobby.address}`."
            )
        return self._lobby.admit(count, self._patience)
