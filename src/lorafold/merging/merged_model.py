"""Plans a whole merged model, as `merge` writes it and as `inspect --base` foresees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.companions import GENERATION_CONFIG
from lorafold.merging.altered_bases import refuse_altered, refuse_unlisted, smoothing_warnings
from lorafold.merging.encoding import Retyped, as_stored
from lorafold.merging.formats.like import like
from lorafold.merging.formats.quantize import quantised
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.merging.side_files import SideFiles, dropped_weights_warnings, side_files
from lorafold.merging.special_tokens import with_trained_tokens
from lorafold.merging.stored_forms import in_stored_forms
from lorafold.models.configs import changed_settings
from lorafold.models.model import CONFIG, Model
from lorafold.models.tokenizers import is_tokenizer_file
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.schemes import quantisation, unclaimed_scheme
from lorafold.storage.files import File
from lorafold.wording import some


@dataclass(frozen=True)
class MergedModel:
    """The tensors of a merged model under their stored names and types, and its other files.

    `decoded_plan` is the same merge for decoded weights. Its `model` is the one that the output is
    laid out like, which is a template or else the base, and for GGUF has transformers' names.
    """

    plan: MergePlan
    files: SideFiles
    retyped: Sequence[Retyped]
    decoded_plan: MergePlan
    base: Model

    @property
    def quantisation(self) -> str | None:
        """The names of the schemes that the output is written in, or None if it has none."""
        model, recipes = self.decoded_plan.model, self.plan.recipes
        after = {tensor.name: f"GGUF {tensor.after}" for tensor in self.retyped}
        schemes = {after.get(key, r.packed.scheme) for key, r in recipes.items() if r.packed}
        for weight in model.decoded_tensors.values():
            if isinstance(weight, QuantisedWeight):
                key, codes = next(iter(weight.parts.items()))
                if (own := recipes.get(key)) and own.is_copy and own.spec.dtype == codes.dtype:
                    schemes.add(weight.scheme)
        return unclaimed_scheme(model) or ", ".join(sorted(schemes)) or None


def plan_merged_model(
    base: Model, weighted: Sequence[tuple[Adapter, float]], options: MergeOptions
) -> MergedModel:
    """Plans the merge, and raises every refusal that does not depend on where the output goes."""
    refuse_altered(base, options)
    decoded = plan_merge(base, weighted, options)
    if options.like:
        decoded = like(decoded, options.like, options.is_file)
    elif options.quantize:
        decoded = quantised(decoded, options.quantize, options.is_file)
    elif not options.dtype:
        refuse_unlisted(decoded)
    has_template = bool(options.like or options.quantize)
    plan = decoded if options.dtype else in_stored_forms(decoded)
    plan, retyped = as_stored(plan, options.dtype, options.keeps_formats, has_template)
    files = side_files(plan.model, plan.adapters, is_requantised=bool(options.quantize))
    plan, files = with_trained_tokens(plan, files)
    warnings = (
        *smoothing_warnings(base, plan.adapters),
        *plan.warnings,
        *_format_warnings(base, options),
        *_config_warnings(base, plan.adapters),
    )
    return MergedModel(replace(plan, warnings=warnings), files, retyped, decoded, base)


def _format_warnings(base: Model, options: MergeOptions) -> Iterator[str]:
    """Warns of a base that is rounded a second time, or that has no quantisation to keep."""
    scheme = quantisation(base)
    if options.keeps_formats and not scheme:
        yield f"--quantize same has no effect, since {base.label} is not quantised"
    if scheme and (options.like or options.quantize):
        yield (
            f"{base.label} is quantised already ({scheme}), so the result has the errors of two "
            "roundings; the 16-bit original gives a better one"
        )


def _config_warnings(base: Model, adapters: Sequence[Adapter]) -> Iterator[str]:
    """Names the settings that a trainer changed in a config saved beside the adapter."""
    for checkpoint in (adapter.checkpoint for adapter in adapters):
        file = checkpoint.beside(CONFIG) if checkpoint.is_folder else None
        if file and (keys := changed_settings(base.config, file.read_json())):
            yield (
                f"{file.label} differs from the base's config in {some(keys, 8)}, and the result "
                "keeps the base's values; change them if the adapter was trained with the others"
            )


def lost_file_warnings(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Names the trained files of the base and the adapters that the merged model does not get."""
    remedy = "the model has no use for such a file, or takes it from another adapter"
    if not is_folder:
        remedy = "only a folder as the output can hold such files"
    checkpoints = [adapter.checkpoint for adapter in merged.plan.adapters]
    kept = _kept_files(merged, is_folder)
    if merged.plan.model.checkpoint.is_gguf and (own := merged.files.merged.get(GENERATION_CONFIG)):
        kept = {**kept, GENERATION_CONFIG: own}  # llama.cpp reads none, so it is not missed
    yield from companions.lost_file_warnings(checkpoints, kept, remedy)
    if is_folder:
        yield from dropped_weights_warnings(merged.plan.model, merged.plan.adapters)


def adapters_left_out(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Yields the adapters' files and archive entries that the merged model does not get."""
    kept = _kept_files(merged, is_folder)
    for adapter in merged.plan.adapters:
        files = companions.carried_files(adapter.checkpoint)
        yield from (files[name].label for name in companions.lost_files(files, kept))
        yield from (*adapter.checkpoint.left_out(None), *adapter.bundled)


def _kept_files(merged: MergedModel, is_folder: bool) -> Mapping[str, File]:
    """Returns the files that stay in effect, which beside bare weights are the base's.

    A GGUF file takes an adapter's tokenizer into its header.
    """
    files = merged.files
    if is_folder:
        return files.merged
    is_gguf = merged.plan.model.checkpoint.is_gguf
    in_header = {n: f for n, f in files.merged.items() if is_gguf and is_tokenizer_file(n)}
    return {**files.of_base, **in_header}
