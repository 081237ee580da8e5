"""`lorafold.shrink`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from lorafold.adapters.files import ConfigSource
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError, UsageError
from lorafold.execution.outputs import write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.execution.threads import worker_count
from lorafold.operations.shrink.architectures.base import Architecture
from lorafold.operations.shrink.calibration.job import Job, Settings, TextSource
from lorafold.operations.shrink.cuts import Selection
from lorafold.operations.shrink.report import ShrinkReport
from lorafold.operations.shrink.sizes import legal_widths, parse_request
from lorafold.operations.shrink.storing import Store
from lorafold.operations.shrink.subjects import open_subject
from lorafold.storage.hub import Access, Progress
from lorafold.storage.sources import Source
from lorafold.storage.tensors import Spec
from lorafold.weights.models import dtype_settings, updated
from lorafold.weights.rounding import parse_dtype

METHODS = ("slice", "activation", "rotate")


def shrink(
    model: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    hidden: int | None = None,
    mlp: int | None = None,
    heads: int | None = None,
    method: str | None = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    refit: bool = True,
    windows: int = 32,
    window_tokens: int = 256,
    config: ConfigSource | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ShrinkReport:
    """Narrows a model, and writes weights and a config that the stock library loads.

    `model` may be a folder, a pipeline, a Hub reference, or a file or state dict with `config`.
    `calibrate` is one path or several, of text or JSON Lines. With no `output`, the report carries
    the tensors and the config. The other options are those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    request, new_dtype = parse_request(hidden, mlp, heads), parse_dtype(dtype)
    settings = Settings.parse(calibrate, evaluate, tokenizer, windows, window_tokens, device)
    destination = None if output is None else Destination.of(output, force)
    runner = Runner("Shrinking", progress, worker_count(workers))
    if destination and isinstance(model, str | os.PathLike):
        destination.check([Path(model), *settings.paths])
    computes = not dry_run or evaluate is not None
    subject = open_subject(model, config, Access(download=computes, progress=progress))
    architecture = subject.architecture
    old, new = architecture.widths, legal_widths(architecture, request)
    method = _method(method, architecture, settings, refit)
    refit, turns = refit and method == "rotate", hidden is not None and method == "rotate"

    selection = Selection(architecture.slices(new), architecture.factors(new))
    before = {name: part.tensor for name, part in subject.parts.items()}
    specs = {
        name: Spec(new_dtype or part.tensor.dtype, selection.shape(part))
        for name, part in subject.parts.items()
    }
    changes = {
        k: v for k, v in architecture.settings(new).items() if architecture.config.get(k) != v
    }
    changes |= dtype_settings(subject.model.config, new_dtype) if new_dtype else {}
    new_config = updated(subject.model.config, changes)
    store = None
    if destination:
        store = Store(subject, destination, new_config, new.hidden < old.hidden or turns)
        store.check(settings.paths)

    results, job = None, Job(subject, settings, progress)
    scores: list[float | None] = [None, None]
    if not computes and settings.paths:
        with job.started(None):  # which tries the texts and the tokenizer
            pass
    if computes:
        if store and not dry_run:
            store.check_space(specs)
        with ExitStack() as resources:
            if settings.paths:
                resources.enter_context(job.started(destination.path if destination else None))
            scores[0] = job.perplexity("Evaluating the original", before, subject.model.config)
            if method == "rotate":
                tensors = job.rotate(new, specs, turns=turns, refit=refit)
            else:
                selection = job.select(new, selection) if method == "activation" else selection
                tensors = {n: selection.cut(p, specs[n].dtype) for n, p in subject.parts.items()}
            tied = [name for name in subject.tied if name in tensors]
            tensors |= {n: tensors[tied[0]] for n in tied if specs[n].dtype == specs[tied[0]].dtype}
            scores[1] = job.perplexity("Evaluating the result", tensors, new_config)
            if store and not dry_run:
                store.write(tensors, runner)
            elif not dry_run:
                _, results = write_memory(specs, lambda name: copies(name, tensors[name]), runner)

    config_file = store.config_destination if store else None
    counted = before.keys() - [name for name in subject.tied if name in before][1:]
    return ShrinkReport(
        model=subject.pipeline.label if subject.pipeline else subject.model.label,
        architecture=architecture.name,
        method=method,
        refit=refit,
        output=destination.label if destination else None,
        config_file=config_file.label if config_file else None,
        dry_run=dry_run,
        widths_before=old,
        widths=new,
        parameters_before=sum(before[name].count for name in counted),
        parameters=sum(specs[name].count for name in counted),
        size_before_bytes=sum(tensor.size_bytes for tensor in subject.model.weights.values()),
        size_bytes=sum(spec.size_bytes for spec in specs.values()),
        calibration=job.sources,
        perplexity_before=scores[0],
        perplexity=scores[1],
        config_changes=changes,
        left_out=(*subject.obsolete, *(store.left_out() if store else [])),
        warnings=(
            *job.warnings,
            *_warnings(method, architecture, new == old),
            *(store.warnings() if store else ()),
        ),
        config=new_config,
        tensors=results,
    )


def _method(asked: str | None, architecture: Architecture, settings: Settings, refit: bool) -> str:
    """By default the best that the inputs allow."""
    if asked not in (None, *METHODS):
        raise UsageError(f"--method is one of {', '.join(METHODS)}, not {asked!r}")
    language, name = architecture.LANGUAGE, architecture.name
    possible = METHODS[: 1 + bool(language) + bool(language and language.sublayers)]
    method = asked or (possible[-1] if settings.calibrate else "slice")
    if method not in possible:
        raise UnsupportedError(f"--method {method} is not for {name}; use {' or '.join(possible)}")
    if settings.calibrate and not language:
        raise UnsupportedError(f"--calibrate is for language models, and {name} is none")
    if settings.evaluate and not (language and language.final_norm):
        raise UnsupportedError(f"--evaluate needs a model that predicts the next token, not {name}")
    if (method == "slice") == bool(settings.calibrate):
        need = "uses no data, so leave out" if settings.calibrate else "needs"
        raise UsageError(f"--method {method} {need} --calibrate TEXT")
    if not refit and method != "rotate":
        raise UsageError(f"--no-refit belongs to --method rotate, and this is {method}")
    return method


def _warnings(method: str, architecture: Architecture, is_same: bool) -> Iterator[str]:
    if is_same:
        yield "these are the sizes that the model has, so nothing is narrowed"
    elif method == "slice":
        better = "; --calibrate TEXT keeps far more" if architecture.LANGUAGE else ""
        yield (
            "slice looks at no data, so the result is a starting point for training and not a "
            f"finished model{better}"
        )
    if architecture.config.get("auto_map"):
        yield (
            f"{architecture.label} names code of its own (auto_map); the model was narrowed as a "
            f"stock {architecture.name}"
        )
