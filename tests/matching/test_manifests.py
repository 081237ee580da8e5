"""Every full-size adapter against every full-size base, by names and shapes."""

from pathlib import Path

import pytest

import lorafold
from tests.support import manifests

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "manifests"
pytestmark = pytest.mark.reference


def stem(path):
    return path.name.removesuffix(".json.gz")


@pytest.fixture(scope="module")
def bases(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {
        stem(path): manifests.base(folder / stem(path), manifests.read(path)["tensors"])
        for path in (FOLDER / "bases").iterdir()
    }


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("adapters/*")), ids=stem)
def test_an_adapter_fits_its_bases_and_no_other(path, bases, tmp_path):
    manifest = manifests.read(path)
    adapter = manifests.hollow(tmp_path / "adapter.safetensors", manifest["tensors"])
    fits = {name: lorafold.inspect(adapter, base=base).fit for name, base in bases.items()}
    changed = {name: fit.weights_changed for name, fit in fits.items() if fit.fits}
    assert changed == manifest["base_weights_changed"]
    for name, partly in manifest.get("resolves_partly_onto", {}).items():
        if "widen" not in fits[name].problem:
            assert len(fits[name].unmatched) == partly["unresolved_modules"]
        assert partly["example"] in fits[name].problem


@pytest.mark.parametrize(
    ("adapter", "base", "words"),
    [
        ("sdxl-kohya", "flux1-dev-bfl", "an SDXL adapter; the base is FLUX"),
        ("sd15-kohya", "sdxl-sgm", "an SD1.5 adapter; the base is SDXL"),
        ("flux-diffusers", "qwen-image", "a FLUX adapter; the base is Qwen-Image"),
        ("qwen-image-diffusers", "flux1-dev-diffusers", "a Qwen-Image adapter; the base is FLUX"),
    ],
)
def test_a_wrong_family_is_named_and_never_allowed(adapter, base, words, bases, tmp_path):
    shapes = manifests.read(FOLDER / "adapters" / f"{adapter}.json.gz")["tensors"]
    path = manifests.hollow(tmp_path / "adapter.safetensors", shapes)
    with pytest.raises(lorafold.LorafoldError, match=words):
        lorafold.merge(bases[base], path, allow_unmatched=True, dry_run=True)
