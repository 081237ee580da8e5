"""mmpretrain's checkpoints, and configs that are read without being run."""

import pytest
import torch

import lorafold
from lorafold.dialects.mmpretrain.config import read_config
from lorafold.errors import InputError, MismatchError
from lorafold.storage.files import LocalFile
from tests.support import native, plain
from tests.support.native import MMPRETRAIN_CONFIG as CONFIG
from tests.support.single_files import truncated


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scale(name):
    return 2 if ".0." in name else 3  # the target 1.qkv is also an ending of 11.qkv


def test_the_output_is_the_plain_classifier(tmp_path):
    backbone, pairs, head = native.mmpretrain(tmp_path)
    report = lorafold.merge("epoch.pth", output="out.pth")
    written = torch.load("out.pth", weights_only=True)
    assert written["meta"] == {"cfg": CONFIG} and len(written) == 2
    assert list(written["state_dict"]) == [*head, *backbone]
    plain.assert_same(written["state_dict"], plain.merged(backbone | head, pairs, scale))
    assert report.left_out == ("head.old.weight", "message_hub")


def test_the_position_table_follows_the_image_size(tmp_path):
    backbone, _, _ = native.mmpretrain(tmp_path, CONFIG.replace("img_size=8", "img_size=(12, 6)"))
    old, new = (
        backbone["backbone.pos_embed"],
        lorafold.merge("epoch.pth").tensors["backbone.pos_embed"],
    )
    planes = old[0, 1:].T.reshape(10, 1, 4, 4)
    grid = torch.nn.functional.interpolate(planes, (6, 3), mode="bicubic").reshape(10, 18).T
    torch.testing.assert_close(new[0], torch.cat([old[0, :1], grid]))


def test_a_resized_checkpoint_carries_its_new_ranks_in_its_config(tmp_path):
    backbone, pairs, _ = native.mmpretrain(tmp_path)
    report = lorafold.resize("epoch.pth", "small.pth", max_error=0.45)
    merged, whole = lorafold.merge("small.pth").tensors, plain.merged(backbone, pairs, scale)
    assert len({module.rank for module in report.modules}) > 1
    for module in report.modules:
        name = f"{module.name}.weight"
        expected = truncated(whole[name] - backbone[name], module.rank).float()
        torch.testing.assert_close(merged[name] - backbone[name], expected)


def test_a_rank_that_disagrees_with_the_file_is_refused(tmp_path):
    native.mmpretrain(tmp_path, CONFIG.replace("rank=3", "rank=4"))
    with pytest.raises(MismatchError, match="rank 4, but its factors have rank 3"):
        lorafold.merge("epoch.pth")


PARENT = "size = 4\nmodel = dict(a=dict(x=1, y=2), b=dict(x=1), c=[1, 2], d=size * 2)\n"
CHILDREN = {
    "inherited": "_base_ = 'sub/parent.py'\nmodel = dict(a=dict(x=5), b=dict(_delete_=True), "
    "c=[3])",
    "referring": "_base_ = ['sub/parent.py']\n_base_.model.a.x = {{_base_.size}} + 1\n"
    "model = {'b': {'_delete_': True}, 'c': [_base_.size - 1]}",
    "imported": "from mmengine.config import read_base\nwith read_base():\n"
    "    from .sub.parent import *\nmodel.update(a=dict(x=5), c=[3])\nmodel['b'] = dict()",
}


@pytest.mark.parametrize("style", CHILDREN)
def test_dicts_merge_and_lists_are_replaced(tmp_path, style):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/parent.py").write_text(PARENT + "unused = [round(x) for x in model]")
    text = CHILDREN[style].replace("\n", "\r\n")
    (tmp_path / "child.py").write_bytes(b"\xef\xbb\xbf" + text.encode())
    model = read_config(LocalFile(tmp_path / "child.py"))["model"]
    assert model == {"a": {"x": 5, "y": 2}, "b": {}, "c": [3], "d": 8}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CONFIG.replace("alpha=6", "alpha=open('ran', 'w').write('x')"), "alpha, on line 4"),
        (CONFIG + "import os\nos.mkdir('ran')", "line 10 .* without running"),
        (CONFIG + "if True:\n    model = {}", "without running"),
        (CONFIG.replace("alpha=6", "alpha=[0] * 10 ** 12"), "without running"),
        ("_base_ = 'config.py'", "inherits from itself"),
        ("_base_ = 'mmpretrain::vit.py'", "not a file beside it"),
        ("model = dict(", "not a config"),
        ("model = dict(backbone=dict(type='ResNet'))", "not a LoRAModel"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused_unrun(tmp_path, text, cause):
    native.mmpretrain(tmp_path)
    (tmp_path / "config.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        lorafold.merge("vit.pth", "epoch.pth", "out.pth", config="config.py")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out.pth").exists()
