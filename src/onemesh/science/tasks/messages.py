"""Signed Python objects sent between workers, which poll for them: the messages of work stealing."""

import hmac
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch

from onemesh.comm.communicator import Communicator
from onemesh.comm.work import Work

_DIGEST, _DIGEST_BYTES = "sha256", 32
Message = TypeVar("Message")


class Messenger(Generic[Message]):
    """For one thread at a time. Every message must be received before the communicator has another use.

    Traffic between workers is not authenticated, so nothing is unpickled unless it is signed with `key`.
    """

    def __init__(self, comm: Communicator, key: bytes) -> None:
        self._comm, self._key = comm, key
        self._counts: Counter[tuple[int, int]] = Counter()
        self._sending: list[Work] = []

    def send(self, rank: int, message: Message) -> None:
        """Returns at once."""
        body = bytearray(pickle.dumps(message))
        body += self._signature(self._comm.rank, rank, body)
        parts = (torch.tensor([len(body)]), torch.frombuffer(body, dtype=torch.uint8))
        self._sending = [work for work in self._sending if not work.done()]
        self._sending.append(self._comm.exchange([(rank, part) for part in parts], [], async_op=True))

    def arrivals(self) -> Iterator[tuple[int, Message]]:
        """The sender and the content of messages that have come. Raises CommError once a worker has failed."""
        comm = self._comm
        for rank in range(comm.size):
            while rank != comm.rank and comm.has_message(rank):
                comm.recv(length := torch.empty(1, dtype=torch.int64), rank)
                comm.recv(body := torch.empty(int(length), dtype=torch.uint8), rank)
                content, signature = body.numpy().data[:-_DIGEST_BYTES], body.numpy().data[-_DIGEST_BYTES:]
                if not hmac.compare_digest(signature, self._signature(rank, comm.rank, content)):
                    raise ConnectionError(f"a message from rank {rank} has the wrong signature")
                yield rank, pickle.loads(content)

    def _signature(self, sender: int, receiver: int, content: bytearray | memoryview) -> bytes:
        # Messages are numbered, so that none can be played again.
        self._counts[sender, receiver] += 1
        key = b"%d %d %d %s" % (sender, receiver, self._counts[sender, receiver], self._key)
        return hmac.digest(key, content, _DIGEST)
