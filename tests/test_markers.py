"""The markers that keep some cases of a test in the default suite."""

import pytest


@pytest.mark.slow_except("a-*", "b-2")
@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("letter", "ab")
def test_only_the_cases_that_fit_no_pattern_are_slow(letter, number, request):
    assert ("slow" in request.keywords) == ((letter, number) == ("b", 1))


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("number", range(5))
def test_the_first_case_and_each_nth_after_it_are_quick(number, request):
    assert ("slow" in request.keywords) == (number in (1, 2, 4))
