"""What all reports have in common."""

import lorafold
from tests.support import plain


def test_a_repr_is_a_few_lines_however_many_modules_there_are(tmp_path):
    names = [f"layers.{index}.proj" for index in range(200)]
    adapter = plain.save_peft(tmp_path / ("long" * 40), plain.factors(names, (6, 8)))
    base = {f"{name}.weight": plain.noise(6, 8) for name in names}
    merged = lorafold.merge(base, adapter)
    for report in (
        merged,
        lorafold.inspect(adapter),
        lorafold.resize(adapter, rank=1),
        lorafold.verify(merged.tensors, base, adapter),
    ):
        text = repr(report)
        assert text.startswith(type(report).__name__) and "modules=<200 items>" in text
        assert len(text) < 600 and len(text.splitlines()) <= 6
        assert len(report.as_dict()["modules"]) == 200
