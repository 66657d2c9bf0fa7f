"""The advice of `pm.diagnose`, on fixed figures."""

import pytest

from parallel_magics.loaders.diagnosis.report import NONE, OURS, STOCK, Diagnosis, Trial


@pytest.mark.parametrize(
    ("rates", "advised"),
    [((100, 180, 150), STOCK), ((100, 150, 180), OURS), ((100, 180, 175), OURS), ((100, 104, 103), NONE)],
)
def test_the_advice_is_the_fastest_setting_or_a_lighter_one_about_as_fast(rates, advised):
    trials = [Trial(*each, 0.1) for each in zip((NONE, STOCK, OURS), (0, 2, 2), rates, strict=True)]
    assert Diagnosis("dl", "Scans", is_iterable=False, is_fastai=False, trials=trials).best.kind == advised
