"""Adapters that people published, resized and loaded onto their bases from the Hub."""

import pytest
from peft import PeftModel

import lorafold
from tests.operations.merge.test_real_adapters import CASES, task_of
from tests.support import models
from tests.support.single_files import error

pytestmark = [pytest.mark.reference, pytest.mark.usefixtures("hub")]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_resized_adapter_loads_with_the_reported_error(shared, tmp_path, name):
    folder = shared / "real" / name
    case = models.read_config(folder, "case.json")
    report = lorafold.resize(folder, tmp_path / "small", max_error=0.3)
    assert report.error <= 0.3 and report.size_bytes <= report.size_before_bytes
    assert lorafold.inspect(tmp_path / "small", base=case["base_model"]).fit.fits
    if case["measured"]["peft_merge_and_unload"] != "ok":
        return  # PEFT cannot load the original either

    def applied(adapter):
        options = {k: v for k, v in case["merged_config_needs"].items() if k == "num_labels"}
        base = models.load(case["base_model"], task_of(case), **options)
        layers = PeftModel.from_pretrained(base, adapter, torch_device="cpu").named_modules()
        return {n: m.get_delta_weight("default") for n, m in layers if hasattr(m, "lora_A")}

    measured = error(applied(tmp_path / "small"), applied(folder))
    assert measured == pytest.approx(report.error, rel=1e-3, abs=1e-6)
