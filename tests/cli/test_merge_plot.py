"""The picture of a merge."""

import pytest

import lorafold
from lorafold.cli.plots.merge import figure


@pytest.mark.parametrize(
    ("options", "curves"),
    [({}, []), ({"strength": "1..0.5"}, ["--strength"]), ({"alpha": "4..8"}, ["--alpha"])],
)
def test_only_the_curves_that_were_given_are_drawn(job, options, curves):
    report = lorafold.merge(job.base, f"{job.adapter}:0.5", dry_run=True, **options)
    *above, bars = figure(report).axes
    assert [axes.get_ylabel() for axes in above] == curves
    expected = [module.scale * module.strength for module in report.modules]
    assert [bar.get_height() for bar in bars.patches] == pytest.approx(expected)
