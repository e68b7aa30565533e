import math
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from distnn.exchange import ChannelError, DropRule, SumSpec, driver
from distnn.exchange.tree import CHUNK
from tests.exchange.helpers import draw, driver_sums, hand_in, in_threads, tree_sum


def hasty(max_drop_percentage):
    rule = DropRule(0.1, max_drop_percentage)
    rule.limit_s = 0.01
    return rule


def test_the_limit_spends_what_is_left_of_the_budget():
    rule = DropRule(0.04)
    for _ in range(299):
        rule.observe([0.0] * 8, 0)
    assert rule.limit_s == math.inf
    rule.observe([0.0] * 8, 0)
    delays_s = iter(range(788))
    for step in range(100):
        dropped = int(step < 12)
        rule.observe([next(delays_s) for _ in range(8 - dropped)], dropped)
    assert rule.limit_s == 788 - 20  # 4% of 800 is 32, of which 12 are spent.
    for _ in range(100):
        rule.observe([0.0] * 7, 1)
    assert rule.limit_s == pytest.approx(1.01 * 768)


@pytest.mark.parametrize("percentages", [(4, 0.5), (-0.1, 0.5), (0.3, 0.2), (0.1, 1), (math.nan, 0.5)])
def test_percentages_must_be_ordered_fractions(percentages):
    with pytest.raises(ValueError, match="fraction"):
        DropRule(*percentages)


@pytest.mark.parametrize("link", ["memory", "tcp"])
def test_a_late_task_catches_up_on_the_same_totals_and_counts_again(link):
    spec, rule = SumSpec(5, CHUNK + 7, 2), hasty(0.4)
    with driver_sums(spec, [[0, 2], [1, 4], [3]], link, rule) as ((first, late, third), _):
        on_time = [in_threads(lambda s, step=step: hand_in(s, *draw(spec, step)), [first, third]) for step in range(3)]
        rule.limit_s = math.inf
        for step, totals in enumerate(on_time):
            assert late.behind == (step > 0)
            caught_up = late.skip() if late.behind else hand_in(late, *draw(spec, step))
            gradient, tally = (tree_sum([v[0], None, v[2], v[3], None]) for v in draw(spec, step))
            for total in (*totals, caught_up):
                assert (total.gradient.tobytes(), total.tally.tobytes()) == (gradient.tobytes(), tally.tobytes())
                assert (total.dropped, total.last) == (2, 1)
        with pytest.raises(ValueError, match="behind"):
            late.skip()
        for total in in_threads(lambda s: hand_in(s, *draw(spec, 3)), [first, late, third]):
            assert total.dropped == 0 and total.gradient.tobytes() == tree_sum(list(draw(spec, 3)[0])).tobytes()


def test_a_step_waits_for_its_quorum():
    spec = SumSpec(3, 5, 1)
    with ThreadPoolExecutor() as pool, driver_sums(spec, [[0], [1, 2]], drop=hasty(0.5)) as ((small, large), _):
        waiting = pool.submit(hand_in, small, *draw(spec, 0))
        assert not wait([waiting], 0.2).done
        assert hand_in(large, *draw(spec, 0)).dropped == waiting.result(30).dropped == 0


def test_no_task_runs_further_ahead_than_totals_are_kept(monkeypatch):
    monkeypatch.setattr(driver, "MAX_LAG_STEPS", 3)
    spec = SumSpec(2, 5, 1, timeout_s=1)
    with driver_sums(spec, [[0], [1]], drop=hasty(0.5)) as ((fast, _), running):
        assert [hand_in(fast, *draw(spec, step)).dropped for step in range(2)] == [1, 1]
        with pytest.raises(ChannelError):
            hand_in(fast, *draw(spec, 2))
        assert "No response from task 1" in str(running.exception(30))
