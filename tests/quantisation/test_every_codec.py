"""What holds for any merge holds for every codec: resuming, Ray, seeds, verify and dry runs."""

import pickle

import pytest

import lorafold
from lorafold.merging import recipes
from lorafold.merging.tasks import MergeTask
from tests.execution.test_resuming import contents, stop_at
from tests.quantisation import integers, small_floats
from tests.support import plain, quantised
from tests.support.ggml_blocks import TYPES, by_lorafold

FORMATS = {repr(form): form for form in integers.FORMATS} | small_floats.FORMATS
QUICK = (repr(integers.FORMATS[0]), next(iter(small_floats.FORMATS)), "Q4_K", "IQ4_XS")
NAMES = [*FORMATS, *(f"GGUF {kind}" for kind in TYPES)]
each_codec = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.endswith(QUICK) else pytest.mark.sweep) for n in NAMES]
)


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 2000)
    monkeypatch.setattr(recipes, "TASK_BYTES", 8000)


def job(name, folder):
    """The arguments of a merge into a base of that format, by a fifth of its weights' size."""
    folder.mkdir(exist_ok=True)
    if name.startswith("GGUF"):
        kind, layer, shape = name.split()[1], "a", (24, 512)
        tensors = dict.fromkeys(
            ["a.weight", "b.weight"], by_lorafold(plain.noise(*shape), kind, folder)
        )
        base = quantised.write(folder / "base.gguf", tensors, "flux", quantised.Type[kind])
    elif (form := FORMATS[name]) in integers.FORMATS:
        layer, shape = integers.LAYER, form.shape
        base = plain.save_model(folder / "base", form.tensors(), **form.config)
    else:
        layer, shape = "a", small_floats.SHAPE
        base = small_floats.saved(folder / "base", form, small_floats.stored(form, "ab", shape))
    adapter = plain.save_peft(folder / "adapter", plain.factors([layer], shape))
    old, new = (
        lorafold.merge(base, (adapter, strength), dtype="float32").tensors[f"{layer}.weight"]
        for strength in (0, 1)
    )
    return {"base": base, "adapters": (adapter, (old.norm() / (new - old).norm() / 5).item())}


@pytest.mark.one_case_in(4)
@each_codec
def test_a_resumed_run_and_pickled_tasks_give_a_seeds_bytes(name, tmp_path, monkeypatch):
    options = job(name, tmp_path) | {"quantize": "same", "rounding": "stochastic", "seed": 3}
    lorafold.merge(**options, output=tmp_path / "whole", workers=1)
    lorafold.merge(**options | {"seed": 4}, output=tmp_path / "other")
    run = MergeTask.run
    monkeypatch.setattr(
        MergeTask, "run", lambda task, sink: run(pickle.loads(pickle.dumps(task)), sink)
    )
    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(**options, output=tmp_path / "out", resume=True, progress=stop_at(0.4))
    lorafold.merge(**options, output=tmp_path / "out", resume=True, workers=2)
    assert (
        contents(tmp_path / "out") == contents(tmp_path / "whole") != contents(tmp_path / "other")
    )


@pytest.mark.one_case_in(4)
@each_codec
def test_a_dry_run_foresees_the_rounding_and_verify_confirms_it(name, tmp_path):
    options = job(name, tmp_path)
    output = tmp_path / ("out.gguf" if name.startswith("GGUF") else "out")
    estimate, report = (
        lorafold.merge(**options, output=output, quantize="same", dry_run=is_dry)
        for is_dry in (True, False)
    )
    assert estimate.rounding.kept == pytest.approx(report.rounding.kept, abs=1e-3)
    assert lorafold.verify(output, **options).verdict == "merged"
    assert lorafold.verify(options["base"], **options).verdict == "not merged"
    assert not lorafold.verify(output, **options, strength=2).faithful


@pytest.mark.sweep
def test_ray_gives_the_same_bytes(tmp_path):
    pytest.importorskip("ray")
    for number, name in enumerate(name for name in NAMES if name.endswith(QUICK)):
        options = job(name, folder := tmp_path / str(number)) | {"quantize": "same"}
        for ray in (None, "local"):
            lorafold.merge(**options, output=folder / str(ray), ray=ray)
        assert contents(folder / "local") == contents(folder / "None")
