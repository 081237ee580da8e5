"""`--force` replaces the earlier result in a folder, and no other file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import OutputError
from lorafold.execution.earlier_result import NewResult, file_versions, plan_update
from tests.support import plain

OTHERS = """
    README.md .env .notes/results.txt results.json my_config.json prompt.jinja classifier.model
    cat.safetensors model-Q4_K_M.gguf model.fp16.safetensors optimizer.pt .git/HEAD
    quants/model.gguf run1/adapter_model.safetensors run1/adapter_config.json v1/model.safetensors
""".split()


def save(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    return {Path(name): f"the user's {name}".encode() for name in names}


def files(folder):
    return {name: data for name, data in plain.listing(folder).items() if data is not False}


def forget_marks(folder):
    """As copying does, and as with the output of a release that made none."""
    for path in folder.rglob("*"):
        path.touch()


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize("command", ["merge", "resize"])
def test_only_the_earlier_result_goes(job, tmp_path, command, is_marked):
    def run(output, **options):
        if command == "merge":
            return lorafold.merge(job.base, job.adapter, output, **options)
        return lorafold.resize(job.adapter, output, rank=2, **options)

    if is_marked or command == "merge":
        lorafold.merge(job.base, (job.adapter, 2), job.out, max_shard_size=1500)
    else:
        lorafold.resize(job.adapter, job.out, rank=1)
    if not is_marked:
        forget_marks(job.out)
    others = save(job.out, OTHERS)
    run(tmp_path / "fresh")
    for _ in range(2):
        warnings = run(job.out, force=True).warnings
        assert ["keeps its own README.md" in w for w in warnings] == [True] * (command == "merge")
        assert files(job.out) == files(tmp_path / "fresh") | others


def test_a_readme_is_replaced_until_the_user_edits_it(job):
    for strength in (2, 3):
        assert not lorafold.merge(job.base, (job.adapter, strength), job.out, force=True).warnings
        assert f"adapter:{strength}" in (job.out / "README.md").read_text()
    (job.out / "README.md").write_text("my model card")
    (warning,) = lorafold.merge(job.base, job.adapter, job.out, force=True).warnings
    assert (job.out / "README.md").read_text() == "my model card"
    assert "keeps its own README.md" in warning


def test_an_earlier_tokenizer_goes_but_one_that_the_user_added_stays(job):
    (job.base / "added_tokens.json").write_text("{}")
    lorafold.merge(job.base, job.adapter, job.out)
    (job.base / "added_tokens.json").unlink()
    own = save(job.out, ["chat_template.jinja"])
    (warning,) = lorafold.merge(job.base, job.adapter, job.out, force=True).warnings
    assert set(files(job.out)) - set(own) == set(files(job.base)) | {Path("README.md")}
    assert own.items() <= files(job.out).items()
    assert "keeps chat_template.jinja" in warning


def test_a_result_that_the_user_renamed_or_nested_stays(job):
    lorafold.merge(job.base, (job.adapter, 2), job.out)
    lorafold.resize(job.adapter, job.out / "small", rank=1)
    shutil.copy2(job.out / "model.safetensors", job.out / "strong.safetensors")
    before = files(job.out)
    lorafold.merge(job.base, job.adapter, job.out, force=True)
    after = files(job.out)
    changed = {str(name) for name in before if before[name] != after[name]}
    assert changed == {"model.safetensors", "README.md"}


@pytest.mark.parametrize("is_forced", [True, False])
def test_a_file_that_is_saved_during_the_run_stays(job, is_forced):
    lorafold.merge(job.base, (job.adapter, 2), job.out) if is_forced else job.out.mkdir()
    saved = {}

    def progress(*_):
        saved.update(save(job.out, ["results.csv", "other.safetensors"]))

    lorafold.merge(job.base, job.adapter, job.out, force=is_forced, progress=progress)
    assert saved.items() <= files(job.out).items()
    plain.assert_same(load_file(job.out / "model.safetensors"), job.expected)


def test_a_model_that_is_saved_there_during_the_run_is_not_replaced(job):
    lorafold.merge(job.base, job.adapter, job.out)
    saved = {}

    def progress(*_):
        saved.update(save(job.out, ["model.safetensors"]))

    with pytest.raises(OutputError, match="in the way"):
        lorafold.merge(job.base, job.adapter, job.out, force=True, progress=progress)
    assert saved.items() <= files(job.out).items()


def test_an_adapter_that_loaders_would_apply_on_top_stops_the_run_early(job):
    lorafold.merge(job.base, job.adapter, job.out)
    shutil.copytree(job.adapter, job.out, dirs_exist_ok=True, copy_function=shutil.copy)
    before, calls = files(job.out), []
    with pytest.raises(OutputError, match=r"adapter_config\.json.* in the way"):
        lorafold.merge(
            job.base, job.adapter, job.out, force=True, progress=lambda *c: calls.append(c)
        )
    assert files(job.out) == before and not calls


def test_nothing_is_written_through_a_linked_subfolder(job, tmp_path):
    (job.base / "1_Pooling").mkdir()
    (job.base / "1_Pooling/config.json").write_text(json.dumps({"mean": True}))
    lorafold.merge(job.base, job.adapter, job.out)
    shutil.rmtree(job.out / "1_Pooling")
    elsewhere = save(tmp_path / "elsewhere", ["config.json"])
    (job.out / "1_Pooling").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OutputError, match="1_Pooling"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert files(tmp_path / "elsewhere") == elsewhere


def copy_of(source, folder):
    """Returns the files of a copy that has no marks, as a checkpoint that a user trained."""
    shutil.copytree(source, folder, copy_function=shutil.copy)
    return files(folder)


def test_an_adapter_never_replaces_a_users_model(job):
    before = copy_of(job.base, job.out)
    kohya = lorafold.convert(job.adapter, to="kohya").tensors
    save_file(kohya, misnamed := job.out.with_name("model.safetensors"))
    for adapter in (job.adapter, misnamed):
        with pytest.raises(OutputError, match=r"model\.safetensors.* in the way"):
            lorafold.resize(adapter, job.out, rank=2, force=True)
        assert files(job.out) == before
    lorafold.convert(job.adapter, job.out, to="kohya", force=True)
    assert before.items() < files(job.out).items()


def test_a_users_adapter_outlives_a_model_and_another_loaders_adapter(job):
    before = copy_of(job.adapter, job.out)
    with pytest.raises(OutputError, match="in the way"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert files(job.out) == before
    for dialect in ("kohya", "comfy"):
        lorafold.convert(job.adapter, job.out, to=dialect, force=True)
        assert before.items() < files(job.out).items()
    pairs = plain.factors(["model.layers.0.self_attn.q_proj"])
    llama = plain.save_peft(job.out.with_name("llama"), pairs)
    with pytest.raises(OutputError, match=r"adapter_config\.json.* in the way"):
        lorafold.convert(llama, job.out, to="mlx", force=True)  # whose config has PEFT's name


@pytest.mark.parametrize("name", ["adapter_model.bin", "model.safetensors"])
def test_an_unmarked_adapter_for_the_same_loader_goes(job, tmp_path, name):
    """The first release wrote a state dict's result as `model.safetensors`."""
    copy_of(job.adapter, job.out)
    tensors = load_file(job.adapter / "adapter_model.safetensors")
    (job.out / "adapter_model.safetensors").unlink()
    (torch.save if name.endswith(".bin") else save_file)(tensors, job.out / name)
    lorafold.resize(job.adapter, tmp_path / "fresh", rank=2)
    assert not lorafold.resize(job.adapter, job.out, rank=2, force=True).warnings
    assert files(job.out) == files(tmp_path / "fresh")


def test_an_unmarked_model_in_another_container_goes(job, tmp_path):
    save(job.out, ["pytorch_model.bin", "config.json"])
    lorafold.merge(job.base, job.adapter, tmp_path / "fresh")
    assert not lorafold.merge(job.base, job.adapter, job.out, force=True).warnings
    assert files(job.out) == files(tmp_path / "fresh")


def test_an_unmarked_pipeline_goes_with_the_settings_in_its_subfolders(tmp_path):
    names = ["model_index.json", "unet/config.json", "scheduler/scheduler_config.json"]
    names += ["unet/diffusion_pytorch_model.safetensors", "tokenizer/vocab.json"]
    save(tmp_path, names)
    new = NewResult(names=names, staged=tmp_path / "absent", is_adapter=False)
    update = plan_update(tmp_path, "out", new, file_versions(tmp_path))
    assert (update.removed, update.warnings) == (sorted(names), [])


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_config_without_its_checkpoint_is_the_users_own(job, name):
    (job.base / "tokenizer_config.json").write_text("{}")
    own = save(job.out, ["train.py", "data.bin", name])
    with pytest.raises(OutputError, match=f"{name}.* in the way"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert files(job.out) == own


def test_the_tokenizer_of_a_users_model_beside_the_earlier_adapter_stays(job):
    lorafold.resize(job.adapter, job.out, rank=2)
    own = save(job.out, ["model.safetensors", "config.json", "tokenizer_config.json"])
    lorafold.resize(job.adapter, job.out, rank=2, force=True)
    (job.adapter / "tokenizer_config.json").write_text("{}")
    with pytest.raises(OutputError, match=r"tokenizer_config\.json.* in the way"):
        lorafold.resize(job.adapter, job.out, rank=2, force=True)
    assert own.items() < files(job.out).items()


def test_an_edited_config_that_is_replaced_is_named(job):
    lorafold.merge(job.base, job.adapter, job.out)
    before = files(job.out)
    save(job.out, ["config.json"])
    stray = save(job.out, ["model-1-of-2.safetensors"])
    (warning,) = lorafold.merge(job.base, job.adapter, job.out, force=True).warnings
    assert "replaced config.json" in warning and files(job.out) == before | stray


def test_a_users_config_does_not_go_with_an_earlier_adapter(job):
    lorafold.resize(job.adapter, job.out, rank=2)
    save(job.out, ["config.json"])
    before = files(job.out)
    with pytest.raises(OutputError, match=r"holds config\.json.* in the way"):
        lorafold.merge(job.base, job.adapter, job.out, force=True)
    assert files(job.out) == before
