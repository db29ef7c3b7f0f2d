"""The bookkeeping round a CUDA graph, on the CPU, with a capture that fixes addresses as a real one does."""

import pytest
import torch

from onemesh.devices.cuda_graphs import Replayed, capture


class Card:
    def __init__(self):
        self.captures = self.replays = 0

    def capture(self, kernel, inputs):
        self.captures += 1
        results = [torch.empty_like(result) for result in kernel(*(tensor.clone() for tensor in inputs))]

        def replay():
            self.replays += 1
            for room, result in zip(results, kernel(*inputs)):
                room.copy_(result)

        return replay, results


def scaled(weight, x):
    return [weight * x]


def test_results_outlive_later_runs_and_inputs_may_move():
    card, weights = Card(), [torch.randn(3), torch.randn(3)]
    replayed, inputs = Replayed(scaled, [], 10, card.capture), [torch.randn(3) for _ in range(8)]
    results = [replayed(weights[step >= 5], x)[0] for step, x in enumerate(inputs)]
    torch.testing.assert_close(results, [weights[step >= 5] * x for step, x in enumerate(inputs)])
    assert (card.captures, card.replays) == (2, 6)


def test_writes_happen_once_and_in_place():
    def bump(total):
        total.add_(1)
        return []

    card, totals = Card(), [torch.zeros(2), torch.zeros(2)]
    replayed = Replayed(bump, [0], 10, card.capture)
    for step in range(8):
        replayed(totals[step >= 5])
    assert [total.tolist() for total in totals] == [[5, 5], [3, 3]]
    assert card.replays == 3


def test_no_graph_where_copies_cost_more_or_capture_fails():
    def refuse(kernel, inputs):
        raise RuntimeError("operation not permitted when stream is capturing")

    card, weight = Card(), torch.tensor(2.0)
    cases = [(card.capture, torch.ones(1 << 19)), (card.capture, torch.ones(1)), (refuse, torch.ones(3))]
    for capturing, x in cases:
        replayed, inputs = Replayed(scaled, [], 1, capturing), [(x + step).expand(2, -1) for step in range(5)]
        inputs = [tensor if len(x) == 1 else tensor.contiguous() for tensor in inputs]
        assert [replayed(weight, tensor)[0].max().item() for tensor in inputs] == [2, 4, 6, 8, 10]
    assert card.captures == 0


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_stream_as_it_was():
    weight, stream = torch.ones(3, device="cuda"), torch.cuda.current_stream()
    replayed = Replayed(lambda weight: [weight * weight.sum().item()], [], 10)
    assert [replayed(weight)[0].tolist() for _ in range(5)] == [[3, 3, 3]] * 5
    assert torch.cuda.current_stream() == stream and not torch.cuda.is_current_stream_capturing()


@pytest.mark.gpu
def test_graphs_share_a_pool_and_can_be_made_after_all_are_gone():
    weight, x = torch.full((3,), 2.0, device="cuda"), torch.arange(3.0, device="cuda")
    for _ in range(2):
        captured = [capture(scaled, [weight, x]), capture(scaled, [x, x])]
        assert len({replay.__self__.pool() for replay, _ in captured}) == 1
        x += 1
        for (replay, results), expected in zip(captured, (weight * x, x * x)):
            replay()
            assert torch.equal(results[0], expected)
        del captured, replay
