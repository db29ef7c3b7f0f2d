import random

from onemesh.layout import spans
from tests.layouts import listed


def random_span(rng):
    return spans.joined((i, i + 1) for i in range(12) if rng.random() < 0.6)


def test_a_fresh_split_is_balanced():
    assert spans.balanced(((0, 10),), 4) == [((0, 3),), ((3, 6),), ((6, 8),), ((8, 10),)]


def test_spans_act_as_the_lists_of_their_indices():
    rng = random.Random(0)
    for _ in range(500):
        a, b, n, m = random_span(rng), random_span(rng), rng.randrange(12), rng.randint(1, 13)
        assert listed(spans.union([a, b])) == sorted({*listed(a), *listed(b)})
        assert listed(spans.portion(a, n, m)) == listed(a)[n:m]
        assert spans.count_below(a, n) == sum(index < n for index in listed(a))
        assert listed(spans.rolled_back(a, n, 12)) == [(index - n) % 12 for index in listed(a)]
        parts = [listed(part) for part in spans.balanced(a, m)]
        assert [index for part in parts for index in part] == listed(a)
        assert len(parts[0]) - len(parts[-1]) in (0, 1)


def test_an_overlap_pairs_equal_indices_even_if_they_repeat():
    rng = random.Random(1)
    for _ in range(500):
        held, wanted = random_span(rng), random_span(rng) + random_span(rng)
        in_held, in_wanted = spans.overlap(held, wanted)
        common = [index for index in listed(wanted) if index in listed(held)]
        assert [listed(held)[place] for place in listed(in_held)] == common
        assert [listed(wanted)[place] for place in listed(in_wanted)] == common
