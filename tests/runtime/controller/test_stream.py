"""The stream to local workers, one of which reads nothing."""

import numpy as np
import pytest

from onemesh.runtime.controller.stream import Stream
from onemesh.runtime.protocol.commands import Ask, Free
from onemesh.runtime.worker.supervisor import channel_pair


@pytest.mark.timeout(60)
def test_a_worker_with_a_large_message_ahead_of_it_holds_up_no_other():
    (to_slow, slow), (to_quick, quick) = channel_pair(), channel_pair()
    stream, large = Stream({0: to_slow, 1: to_quick}, {}), np.arange(5 << 20)
    stream.emit(Ask(0b01, 0, "large", [large]))
    stream.drain()
    for handle in range(3):
        stream.emit(Free(0b11, handle))
        assert quick.receive() == ([Free], [(0b11, handle)])
    assert np.array_equal(slow.receive()[1][0][3][0], large)
    assert [slow.receive() for _ in range(3)] == [([Free], [(0b11, handle)]) for handle in range(3)]
    stream.close()
