"""Tells what the fields of a PEFT config mean for the weights."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from operator import methodcaller
from typing import Any, TypeVar

from lorafold.adapters.adapter import NO_ALPHA, Scale, TrainingInfo
from lorafold.adapters.patterns import Pattern, PatternOverrides
from lorafold.adapters.wrappers import unwrapped
from lorafold.errors import InputError, UnsupportedError
from lorafold.limits import LARGEST_NUMBER
from lorafold.methods import adalora
from lorafold.methods.method import MethodSettings
from lorafold.methods.pissa import BASE_INITS, BaseInit
from lorafold.methods.registry import method_with_peft_type
from lorafold.methods.settings import peft_version

_Value = TypeVar("_Value")

_IN_PEFT = "merge it in PEFT, with merge_and_unload()"
_AS_PLAIN_LORA = (
    "save it as plain LoRA, with save_pretrained(path_initial_model_for_weight_conversion=...)"
)
_PROMPT_TYPES = """PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING CPT CARTRIDGE
    ADAPTION_PROMPT""".split()
_UNMERGEABLE_TYPES = {
    **dict.fromkeys(_PROMPT_TYPES, "it trains prompts, and has no weights to merge"),
    **dict.fromkeys(
        ("XLORA", "POLY", "LILY"), "it picks its weights for each input; serve it unmerged"
    ),
    "SHADOW": "it runs a second network beside the model; serve it unmerged",
}
_UNMERGEABLE_FIELDS = {
    "alora_invocation_tokens": "aLoRA acts only after its invocation tokens; serve it unmerged",
    "arrow_config": "Arrow picks adapters token by token; serve it unmerged",
    "use_qalora": "QA-LoRA pools the inputs of a quantised layer; serve it unmerged",
    "kasa_config": f"KaSA cuts components out of the base; {_IN_PEFT}",
    "use_bdlora": f"BD-LoRA packs its factors as blocks; {_IN_PEFT}",
    "layer_replication": "it was trained on a deeper model; save that model with its layers "
    "copied, remove this field and merge into that",
    "enable_lora": "it comes from a PEFT release with fused factors; merge it with that release",
}
_UNMERGEABLE_INITS = {
    "corda": f"CorDA removed a part of the base that depends on data; {_AS_PLAIN_LORA}",
    "astra": f"Astra removed a part of the base that depends on data; {_AS_PLAIN_LORA}",
    "lora_ga": f"LoRA-GA removed a part of the base that depends on data; {_AS_PLAIN_LORA}",
    "pissa_niter_": f"fast PiSSA removed a randomly estimated part of the base; {_AS_PLAIN_LORA}",
    "loftq": "LoftQ belongs on a quantised and restored base; merge into the base saved then, "
    "with init_lora_weights set to true",
}
_PLAIN_INITS = frozenset({"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"})
_KNOWN_FIELDS = frozenset(_UNMERGEABLE_FIELDS) | frozenset(
    """task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    r target_modules exclude_modules lora_alpha lora_dropout fan_in_fan_out bias use_rslora
    modules_to_save init_lora_weights layers_to_transform layers_pattern rank_pattern alpha_pattern
    megatron_config megatron_core trainable_token_indices loftq_config eva_config corda_config
    astra_config lora_ga_config use_dora velora_config qalora_group_size monteclora_config
    runtime_config lora_bias target_parameters ensure_weight_tying merge_weights target_r init_r
    tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step lora_dtype lorap_lr_ratio
    lorap_emb_lr""".split()
)
_NAMING_FIELDS = frozenset(
    """target_modules target_parameters exclude_modules modules_to_save rank_pattern alpha_pattern
    trainable_token_indices""".split()
)
_SOUNDS_LIKE_MATH = re.compile(r"^use_|_config$|scal|alpha|rank")


def without_wrappers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config whose names of modules fit the model as it is without torch's wrappers."""

    def cleaned(value: object) -> object:
        if isinstance(value, dict):
            return {unwrapped(name): entry for name, entry in value.items()}
        if isinstance(value, list):
            return list(map(cleaned, value))
        return "|".join(map(unwrapped, value.split("|"))) if isinstance(value, str) else value

    return {k: cleaned(value) if k in _NAMING_FIELDS else value for k, value in fields.items()}


class PeftConfig:
    """A PEFT adapter's config, checked, with the method, ranks and scales that it states."""

    def __init__(self, fields: Mapping[str, Any], label: str, source: str) -> None:
        """Checks the fields. `label` names the config in errors, and `source` in reports."""
        self.fields, self.label, self._source = fields, label, source
        peft_type = self.get("peft_type", str, "LORA").upper()
        if not (method := method_with_peft_type(peft_type)):
            remedy = _UNMERGEABLE_TYPES.get(peft_type, _IN_PEFT)
            raise UnsupportedError(
                f"{label}: {peft_type} is not a method that lorafold applies; {remedy}"
            )
        self.method, self.is_adalora = method, method is adalora.METHOD
        self.rslora = self.get("use_rslora", bool, False)
        self._init = str(fields.get("init_lora_weights")).lower()
        # AdaLoRA keeps its pruning masks in rank_pattern.
        self._ranks = self._overrides("rank_pattern" if not self.is_adalora else "")
        self._alphas = self._overrides("alpha_pattern" if not self.is_adalora else "")
        self._shared_scales: dict[int, Scale] = {}  # by rank, where names make no difference
        targets = fields.get("target_modules")
        self._targets = (
            Pattern(f"^(?:{targets})$", f"{label}: target_modules")
            if isinstance(targets, str) and targets != "all-linear"
            else None
        )

    def get(self, key: str, kind: type[_Value], default: _Value) -> _Value:
        """Returns a field or its default, and refuses a value of another type."""
        value = self.fields.get(key)
        if value is None:
            return default
        if not isinstance(value, kind):
            raise InputError(f"{self.label}: {key} should be a {kind.__name__}, not {value!r}")
        return value

    def names(self, key: str) -> tuple[str, ...]:
        """Returns a field that holds one name or a list of names."""
        value = self.fields.get(key)
        return (value,) if isinstance(value, str) else tuple(map(str, self.get(key, list, [])))

    def _number(self, key: str, value: object) -> float:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not abs(value) < LARGEST_NUMBER
        ):
            raise InputError(f"{self.label}: {key} should be a finite number, not {value!r}")
        return value

    def _overrides(self, key: str) -> PatternOverrides[object]:
        return PatternOverrides(self.get(key, dict, {}), f"{self.label}: {key}")

    @property
    def version(self) -> tuple[int, ...]:
        """The release of PEFT that saved the config, which is empty before 0.18.

        A pre-release counts as its release.
        """
        return peft_version({"peft_version": self.get("peft_version", str, "")})

    @property
    def base_init(self) -> BaseInit | None:
        """The initialisation that took a part out of the base, such as PiSSA, if any."""
        return BASE_INITS.get(self._init)

    @property
    def training(self) -> TrainingInfo:
        """What the config records about the model that was trained."""
        model_class = self.get("auto_mapping", dict, {}).get("base_model_class")
        return TrainingInfo(
            base=self.get("base_model_name_or_path", str, "") or None,
            revision=self.get("revision", str, "") or None,
            task=self.get("task_type", str, "") or None,
            model_class=model_class if isinstance(model_class, str) else None,
            keeps_ties=self.get("ensure_weight_tying", bool, False),
            saved_modules=self.names("modules_to_save"),
        )

    @property
    def unknown_fields(self) -> list[str]:
        """The fields that are set, but whose meaning lorafold does not know."""
        method = self.method
        known = {*_KNOWN_FIELDS, *method.peft_fields, *method.peft_module_lists, method.peft_alpha}
        return [key for key, value in self.fields.items() if value and key not in known]

    @property
    def unsupported_reason(self) -> str | None:
        """The reason why an adapter with this config cannot be applied, if there is one."""
        for key, cause in _UNMERGEABLE_FIELDS.items():
            if self.fields.get(key):
                return f"{self.label} sets {key}: {cause}"
        for key in self.unknown_fields:
            if isinstance(self.fields[key], bool | dict) or _SOUNDS_LIKE_MATH.search(key):
                return (
                    f"{self.label} sets {key}, an unknown field that may change the weights; "
                    "remove it if it does not"
                )
        if self._init in _PLAIN_INITS or self._init in BASE_INITS:
            return None
        causes = (why for start, why in _UNMERGEABLE_INITS.items() if self._init.startswith(start))
        cause = next(causes, f"its effect on the base is unknown; {_IN_PEFT}")
        return f"{self.label} has init_lora_weights={self._init!r}: {cause}"

    def rank_of(self, name: str) -> int:
        """Returns the rank that the config gives a module."""
        return int(self._number("r", self._ranks.get(name, self.fields.get("r", 8))))

    def settings_of(self, name: str) -> MethodSettings:
        """Returns the fields as the method reads them for one module."""
        verdicts = {key: includes(name) for key, includes in self._module_lists.items()}
        return {**self.fields, **verdicts} if verdicts else self.fields

    @cached_property
    def _module_lists(self) -> dict[str, Callable[[str], bool]]:
        """The test of each of the method's lists of modules: a whole regex, or else endings."""
        tests: dict[str, Callable[[str], bool]] = {}
        for key in self.method.peft_module_lists:
            if isinstance(value := self.fields.get(key), str):
                tests[key] = Pattern(f"^(?:{value})$", f"{self.label}: {key}").found_in
            elif value is not None:
                tests[key] = methodcaller("endswith", self.names(key))
        return tests

    def scale_of(self, name: str, rank: int) -> Scale:
        """Returns a module's scale. Its alpha is unknown if the config gives another `rank`.

        `rank` is 0 for a module whose tensors show none.
        """
        if scale := self._shared_scales.get(rank):
            return scale
        scale = self._scale_of(name, rank)
        has_patterns = self.fields.get("rank_pattern") or self.fields.get("alpha_pattern")
        if scale.alpha is not None and not has_patterns:  # a doubt would name the module
            self._shared_scales[rank] = scale
        return scale

    def _scale_of(self, name: str, rank: int) -> Scale:
        if not (field := self.method.peft_alpha) or not (rank or self._scales_any_module):
            return NO_ALPHA
        if not self.method.has_lora_factors:
            return self._scale_without_defaults(name, rank, field)
        alpha = self._number(field, self._alphas.get(name, self.fields.get(field, 8)))
        if self.is_adalora:
            first_rank = abs(self._number("init_r", self.fields.get("init_r", 12)))
            return Scale(self._source, alpha, first_rank + 1e-5)
        divisor = (math.sqrt(rank) if self.rslora else rank) or 1
        if (declared := self.rank_of(name)) != rank:
            doubt = f"{self.label} gives {name} rank {declared}, but its factors have rank {rank}"
            return Scale(doubt, None, divisor)
        if field not in self.fields:
            return Scale("PEFT's default", alpha, divisor)
        return Scale(self._source + (" (rsLoRA)" if self.rslora else ""), alpha, divisor)

    @property
    def _scales_any_module(self) -> bool:
        return self.method.has_lora_factors or bool(self.method.peft_rank)

    def _scale_without_defaults(self, name: str, rank: int, field: str) -> Scale:
        """Returns the scale of another method than LoRA, whose defaults need not be LoRA's."""
        declared = rank
        if (key := self.method.peft_rank) and (key in self.fields or not rank):
            declared = int(self._number(key, self._ranks.get(name, self.fields.get(key))))
            if declared < 1:
                raise InputError(f"{self.label} gives {name} rank {declared}")
        if rank and rank != declared:
            doubt = f"{self.label} gives {name} rank {declared}, but its factors have rank {rank}"
            return Scale(doubt, None, rank)
        if (ignored := self.method.peft_ignored_alpha) and ignored(self.fields):
            return Scale("its release of PEFT, which ignored alpha", declared, declared)
        if field not in self.fields:
            return Scale(f"{self.label} has no {field}", None, declared)
        alpha = self._number(field, self._alphas.get(name, self.fields[field]))
        return Scale(self._source, alpha, declared)

    def selects(self, name: str) -> bool:
        """Says whether `target_modules` may include a module. It is false only when sure."""
        if self._targets:
            return self._targets.found_in(name)
        if name.rpartition(".")[2] in self._listed_targets:
            return True
        segments = name.split(".")
        tails = (".".join(segments[start:]) for start in range(len(segments)))
        return self._listed_targets <= {"all-linear"} or not self._listed_targets.isdisjoint(tails)

    @cached_property
    def _listed_targets(self) -> frozenset[str]:
        return frozenset(self.names("target_modules"))
