"""Every denoiser class of diffusers, with diffusers itself as the judge of each result."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import lorafold
from lorafold.architectures.core import diffusers_classes
from tests.support import class_list, denoisers, plain
from tests.support import diffusers_loras as loras

QUICK = ("FluxTransformer2DModel", "CogVideoXTransformer3DModel", "AnyFlowTransformer3DModel")
CLASSES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.sweep)
    for name in denoisers.names()
]

# Threads only slow down work on tensors this small.
convert, extract, merge = (
    partial(command, workers=1) for command in (lorafold.convert, lorafold.extract, lorafold.merge)
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.fixture(scope="module", params=CLASSES)
def case(request, tmp_path_factory):
    """A tiny base, a LoRA on all of its layers, and the weights that diffusers fuses from them."""
    name, folder = request.param, tmp_path_factory.mktemp("denoiser")
    model, mixins = denoisers.build(name), denoisers.loader_mixins().get(name, [])
    is_unet = any("unet" in mixin._lora_loadable_modules for mixin in mixins) and "UNet" in name
    component = "unet" if is_unet else "transformer"
    model.save_pretrained(folder / "base")
    tuned = loras.trained(model, list(denoisers.layers(model)))
    tuned.save_lora_adapter(folder / "alone")
    return SimpleNamespace(
        name=name,
        model=model,
        mixins=mixins,
        component=component,
        base=folder / "base",
        adapter=loras.save(folder / "adapter", **{component: tuned}),
        unprefixed=folder / "alone" / loras.FILE,
        expected=loras.fused(tuned),
        proved=set(),  # the files that have loaded, since several routes lead to the same one
    )


def assert_loads(case, path, expected=None, tolerance=1e-5):
    """Each loader of the class takes the whole file, and fuses the expected weights from it."""
    if (content := loras.content(path)) in case.proved:
        return
    (prefix,) = {key.partition(".")[0] for key in load_file(path)}
    for mixin in case.mixins or [None]:
        loaded = loras.load(path, mixin, **{case.component if mixin else prefix: case.model})
        plain.assert_same(loras.fused(*loaded.values()), expected or case.expected, tolerance)
    case.proved.add(content)


def assert_merges(case, adapter, folder, expected=None):
    merge(case.base, adapter, folder)
    merged = load_file(folder / "diffusion_pytorch_model.safetensors")
    plain.assert_same(merged, expected or case.expected)


@pytest.mark.slow_except("AnyFlowTransformer3DModel")
def test_a_merge_has_the_weights_that_diffusers_fuses(case, tmp_path):
    assert_merges(case, case.adapter, tmp_path / "merged")


@pytest.mark.slow_except("AnyFlowTransformer3DModel")
def test_an_adapter_that_was_saved_from_the_model_alone_loads_in_its_pipeline(case, tmp_path):
    convert(case.unprefixed, path := tmp_path / "lora.safetensors", to="diffusers")
    assert_loads(case, path)


@pytest.mark.slow_except("AnyFlowTransformer3DModel")
def test_an_extraction_loads(case, tmp_path):
    tuned = copy.deepcopy(case.model)
    tuned.load_state_dict(case.expected)
    tuned.save_pretrained(tmp_path / "tuned")
    path = tmp_path / "lora.safetensors"
    extract(case.base, tmp_path / "tuned", path, to="diffusers", rank=3)
    assert_loads(case, path, tolerance=1e-4)


@pytest.mark.slow_except("AnyFlowTransformer3DModel-comfy-alone")
@pytest.mark.parametrize("has_base", [False, True], ids=["alone", "with-base"])
@pytest.mark.parametrize("dialect", ["comfy", "kohya"])
def test_a_conversion_survives_the_way_back(case, dialect, has_base, tmp_path):
    base = case.base if has_base else None
    there, back = tmp_path / "there.safetensors", tmp_path / "back.safetensors"
    convert(case.adapter, there, to=dialect, base=base)
    if not has_base:
        assert_merges(case, there, tmp_path / "merged")
    convert(there, back, to="diffusers", base=base)
    assert_loads(case, back)


def test_dora_on_each_kind_of_layer_merges_and_loads(case, tmp_path):
    layers = denoisers.layers(case.model)
    kinds = {(type(layer), layer.weight.shape[2:]): name for name, layer in layers.items()}
    tuned = loras.trained(case.model, sorted({*kinds.values(), *list(layers)[::16]}), use_dora=True)
    adapter = loras.save(tmp_path / "adapter", **{case.component: tuned})
    expected = loras.fused(tuned)
    assert_merges(case, adapter, tmp_path / "merged", expected)
    convert(adapter, path := tmp_path / "lora.safetensors", to="diffusers", base=case.base)
    assert_loads(case, path, expected)


def test_inspect_names_the_class_or_its_family(case):
    listed = diffusers_classes.by_name()[case.name]
    names = {listed.title, listed.family}
    names |= {"SD1.5", "SD2", "SDXL"} if listed.family == "SD UNet" else set()
    base, adapter = lorafold.inspect(case.base), lorafold.inspect(case.adapter)
    assert base.families and set(base.families) <= names
    assert names & {*adapter.families, *adapter.lookalikes}
    assert {base.layout, adapter.layout} <= {"diffusers", "shared"}


def test_the_list_of_classes_has_its_layers(case):
    """When this fails for a new diffusers, `python -m tests.support.class_list` mends it."""
    listed = diffusers_classes.by_name()[case.name]
    layers = class_list.patterns({name: tensor.shape for name, tensor in case.expected.items()})
    assert layers <= {*listed.layers, *listed.optional_layers}
