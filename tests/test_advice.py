"""A message recommends only options that its command has, or else names a command that has them."""

import inspect
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import native, plain

COMMANDS = {
    "merge": lambda base, adapter: lorafold.merge(base, adapter),
    "verify": lambda base, adapter: lorafold.verify(base, base, adapter),
    "inspect": lambda base, adapter: lorafold.inspect(adapter, base=base),
    "resize": lambda base, adapter: lorafold.resize(adapter, base=base, rank=1),
    "convert": lambda base, adapter: lorafold.convert(adapter, base=base, to="peft"),
    "combine": lambda base, adapter: lorafold.combine([adapter, adapter], base=base),
    "compare": lambda base, adapter: lorafold.compare([adapter, (adapter, 2)], base=base),
    "extract": lambda base, adapter: lorafold.extract(base, base, rank=1, to="gguf"),
}
FLAG = re.compile(r"(?<![\w-])--(?:no-)?([a-z][a-z-]*)")
NAMED_COMMAND = re.compile(
    rf"(?:`lorafold |run |--alpha to |; (?=merge refuses))({'|'.join(COMMANDS)})\b"
)


def _with_base(job, tensors, **config):
    shutil.rmtree(job.base)
    plain.save_model(job.base, tensors, **config)


def a_module_without_a_place(job):
    _with_base(job, plain.base_tensors(blocks=2))


def a_base_of_other_sizes(job):
    _with_base(job, plain.base_tensors(shape=(5, 4)))


def a_base_in_an_unknown_scheme(job):
    codes = {"layers.0.proj.weight": job.tensors["layers.0.proj.weight"].to(torch.int8)}
    _with_base(job, job.tensors | codes, quantization_config={"quant_method": "unheard"})


def a_missing_config(job):
    (job.adapter / "adapter_config.json").unlink()


def several_files_in_the_base(job):
    (job.base / "model.safetensors").rename(job.base / "first.safetensors")
    save_file(job.tensors, job.base / "second.safetensors")


def a_sign_of_pissa(job):
    base, pairs = native.rwkv()
    job.base = native.saved(job.out.parent / "rwkv.pth", base)
    job.adapter = native.saved(job.out.parent / "run/lora.pth", native.with_loralib_keys(pairs))
    native.saved(job.adapter.with_name("init_pissa.pth"), {})


def messages_of(command, job):
    try:
        report = COMMANDS[command](job.base, job.adapter)
    except LorafoldError as error:
        return [str(error)]
    problem = report.fit.problem if command == "inspect" else None
    return [*report.warnings, *filter(None, [problem])]


def foreign_options(command, message):
    """The options in a message that neither its command has, nor one that it names."""
    functions = (getattr(lorafold, name) for name in (command, *NAMED_COMMAND.findall(message)))
    known = {name for function in functions for name in inspect.signature(function).parameters}
    return [flag for flag in FLAG.findall(message) if flag.replace("-", "_") not in known]


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "fault",
    [
        a_module_without_a_place,
        a_base_of_other_sizes,
        a_base_in_an_unknown_scheme,
        a_missing_config,
        several_files_in_the_base,
        a_sign_of_pissa,
    ],
)
def test_a_recommended_option_exists(fault, command, job):
    fault(job)
    messages = messages_of(command, job)
    assert messages or command != "merge"
    assert [message for message in messages if foreign_options(command, message)] == []


def test_inspect_names_the_command_that_has_the_remedy(job):
    a_module_without_a_place(job)
    assert "with --allow-unmatched" in messages_of("merge", job)[0]
    assert "with --skip" in messages_of("convert", job)[0]
    assert "with `lorafold merge --allow-unmatched`" in messages_of("inspect", job)[-1]
    assert foreign_options("inspect", "pass --skip") == ["skip"]
