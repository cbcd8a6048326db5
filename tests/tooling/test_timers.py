"""The order in which timers are sampled."""

from functools import partial
from types import SimpleNamespace

from pagedkv.bench.timers import measure_median_times


def test_each_timer_is_sampled_once_per_repeat_in_shuffled_order():
    order = []

    def sample(index):
        order.append(index)
        return index

    timers = [SimpleNamespace(sample=partial(sample, index)) for index in range(4)]
    assert measure_median_times(timers, 20) == [0, 1, 2, 3]
    assert all(sorted(order[start : start + 4]) == [0, 1, 2, 3] for start in range(0, 80, 4))
    for index in range(4):
        predecessors = {first for first, second in zip(order, order[1:]) if second == index}
        assert predecessors | {index} == {0, 1, 2, 3}
