"""A subset of the benchmark's planted bugs and hard correct cases."""

import pytest

from benchmarks import planted


def mark_slow_unless(condition, value, name):
    return pytest.param(value, id=name, marks=() if condition else pytest.mark.slow)


BUG_CASES = [
    mark_slow_unless(not case.network, case, case.name)
    for index, case in enumerate(planted.iterate_bugs())
    if index % 4 == 0 or not case.network
]
CORRECT_KINDS = [mark_slow_unless(k >= 15, k, str(k)) for k in (0, 2, 12, 13, 15, 16, 17)]


@pytest.mark.parametrize("case", BUG_CASES)
def test_planted_bug_is_detected_located_and_described(case):
    report = case.run_check()
    assert not report.ok
    assert case.is_located_by(report), report
    assert case.expected_text in str(report).splitlines()[0]


@pytest.mark.parametrize("kind", CORRECT_KINDS)
def test_correct_gradient_causes_no_false_alarm(kind):
    for case in planted.iterate_correct_cases(range(kind, 9 * 18, 18)):
        report = case.run_check()
        assert report.ok, f"{case.name}\n{report}"
