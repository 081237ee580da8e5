"""`--evaluate` gives the figures that transformers and PEFT give, for every kind of text model."""

import json
import random

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from tokenizers import AddedToken
from torch.distributions import Categorical, kl_divergence

import lorafold
from lorafold.calibration.causal.scores import ScoreSums
from lorafold.calibration.settings import CalibrationOptions
from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.models.opening import open_model
from lorafold.operations import evaluating
from lorafold.operations.inputs import open_inputs, parse_hints
from lorafold.storage.hub import HubAccess
from tests.support import answers, models, widths
from tests.support.answers import assert_evaluation, assert_figures, of_lines, with_adapter

TARGETS = {"gpt2": ["c_attn"], "t5": ["q", "wo"], "distilbert": ["v_lin"], "gpt_neox": ["dense"]}
TARGETS |= {"bert": ["value"], "roberta": ["value"], "llava": r".*language_model.*v_proj"}


@pytest.fixture
def texts(tmp_path):
    return tuple(answers.save_texts(tmp_path))


def reduced(folder, family, text, task=None, peft_task=None, base_task=None, **options):
    """Cuts an adapter to rank 1, and returns the evaluation, then its three models."""
    base, task = folder / "base", models.FAMILIES[family][0] if task is None else task
    if not base.exists():
        answers.save_base(base, family, base_task)
    config = models.lora(TARGETS.get(family, ["v_proj"]), task_type=peft_task)
    models.attach(models.load(base, task, **options), config).save_pretrained(folder / "old")
    evaluation = lorafold.combine([folder / "old"], folder / "new", rank=1, **text).evaluation
    old, new = (with_adapter(base, folder / name, task, **options) for name in ("old", "new"))
    bare = with_adapter(base, folder / "old", task, **options)  # it keeps any trained head
    for name, parameter in bare.named_parameters():
        parameter.data *= "lora_" not in name
    return evaluation, old, new, bare


@pytest.mark.slow_except("llama")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "llava"])
def test_a_language_model_predicts_each_next_token(tmp_path, texts, family):
    if family == "llava":
        text_config = models.FAMILIES[family][1]["text_config"] | {"vocab_size": widths.VOCABULARY}
        widths.saved(models.build(family, text_config=text_config), tmp_path / "base")
    evaluation, *three = reduced(tmp_path, family, texts[0])
    assert (evaluation.task, evaluation.examples) == ("causal-lm", 5)
    assert_evaluation(evaluation, answers.next_tokens, *three)


@pytest.mark.slow_except("bert")
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_masked_model_fills_in_every_seventh_token(tmp_path, texts, family):
    tokenizer = widths.tokenizer()
    mask, first = (AddedToken(word, single_word=True) for word in ("w0", "w1"))
    tokenizer.add_special_tokens({"mask_token": mask, "cls_token": first})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    options = texts[0] | {"tokenizer": tmp_path / "tokenizer"}
    evaluation, *three = reduced(tmp_path, family, options)

    def answer(model):
        tokens = answers.windows()
        logits = model(input_ids=tokens.index_fill(1, torch.tensor([1, 8]), 0)).logits
        return logits[:, [1, 8]].flatten(0, 1), tokens[:, [1, 8]].flatten()

    assert evaluation.task == "masked-lm"
    assert_evaluation(evaluation, answer, *three)


@pytest.mark.slow_except("t5")
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_decoder_continues_what_its_encoder_reads(tmp_path, texts, family):
    evaluation, *three = reduced(tmp_path, family, texts[0])

    def answer(model):
        halves = answers.windows(answers.WINDOW // 2)[:10]
        logits = model(input_ids=halves[::2], labels=halves[1::2].contiguous()).logits
        return logits.flatten(0, 1), halves[1::2].flatten()

    assert evaluation.task == "seq2seq"
    assert_evaluation(evaluation, answer, *three)


@pytest.mark.slow_except("bert-SequenceClassification-SEQ_CLS")
@pytest.mark.parametrize(
    ("family", "task", "peft_task"),
    [
        ("bert", "SequenceClassification", "SEQ_CLS"),
        ("roberta", "SequenceClassification", "SEQ_CLS"),
        ("distilbert", "SequenceClassification", "SEQ_CLS"),
        ("llama", "SequenceClassification", "SEQ_CLS"),
        ("bert", "TokenClassification", "TOKEN_CLS"),
    ],
)
def test_a_classifier_labels_each_line_and_lends_the_base_its_head(
    tmp_path, texts, family, task, peft_task
):
    if family == "bert":  # with a pooler, as the published ones have
        answers.save_base(tmp_path / "base", family, "PreTraining")
    evaluation, *three = reduced(tmp_path, family, texts[1], task, peft_task, num_labels=3)

    def answer(model):
        return torch.cat([found.logits.view(-1, 3) for found in of_lines(model)]), None

    assert evaluation.examples == len(answers.LINES)
    assert evaluation.base.borrowed and not evaluation.results[0].borrowed
    assert_evaluation(evaluation, answer, *three)


def test_each_label_of_several_is_a_choice_of_its_own(tmp_path, texts):
    task, kind = "SequenceClassification", "multi_label_classification"
    answers.save_base(tmp_path / "base", "bert", task, num_labels=3, problem_type=kind)
    evaluation, *three = reduced(tmp_path, "bert", texts[1], task)

    def answer(model):
        yes = torch.cat([found.logits[0] for found in of_lines(model)]).double().sigmoid()
        return torch.stack([1 - yes, yes], 1).log(), None

    assert_evaluation(evaluation, answer, *three)


def test_a_model_with_one_output_is_compared_by_its_scores(tmp_path, texts):
    task = "SequenceClassification"
    evaluation, *three = reduced(tmp_path, "llama", texts[1], task, "SEQ_CLS", num_labels=1)
    old, *others = (torch.cat([found.logits for found in of_lines(model)]) for model in three)
    expected = [(own - old).square().mean().sqrt().item() for own in others]
    found = [evaluation.results[0].score_error, evaluation.base.score_error]
    assert (evaluation.task, evaluation.base.kl) == ("scoring", None)
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_model_for_questions_chooses_a_start_and_an_end(tmp_path, texts):
    evaluation, old, new, _ = reduced(
        tmp_path, "bert", texts[1], "QuestionAnswering", "QUESTION_ANS"
    )
    divergences = [
        kl_divergence(*(Categorical(logits=own[side].double()) for own in (p, q))).item()
        for p, q in zip(of_lines(old), of_lines(new), strict=True)
        for side in ("start_logits", "end_logits")
    ]
    assert evaluation.answers == len(divergences)
    assert evaluation.results[0].kl == pytest.approx(sum(divergences) / len(divergences), rel=2e-3)


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize(
    ("base_task", "peft_task"), [("", None), (None, "FEATURE_EXTRACTION"), (None, None)]
)
def test_a_model_without_a_head_is_compared_by_its_mean_state(
    tmp_path, texts, base_task, peft_task
):
    evaluation, *three = reduced(tmp_path, "bert", texts[1], "", peft_task, base_task)
    old, *others = (torch.cat([f.last_hidden_state.mean(1) for f in of_lines(m)]) for m in three)
    assert_cosines(evaluation, old, *others)


@pytest.mark.slow_except("cls")
@pytest.mark.parametrize("pooling", ["cls", "mean", "max", "lasttoken", "weightedmean"])
def test_embeddings_are_those_of_sentence_transformers(tmp_path, texts, pooling):
    tokenizer = widths.tokenizer()
    tokenizer.pad_token = "w0"
    tokenizer.save_pretrained(answers.save_base(tmp_path / "body", "bert", ""))
    steps = [Transformer(str(tmp_path / "body")), Pooling(models.HIDDEN, pooling)]
    encoder = SentenceTransformer(modules=[*steps, Dense(models.HIDDEN, 7)], device="cpu")
    encoder.save(str(tmp_path / "base"), create_model_card=False)
    evaluation, *three = reduced(tmp_path, "bert", texts[1], "")

    def embeddings(model):
        steps[0].auto_model.load_state_dict(model.merge_and_unload().state_dict())
        return encoder.encode(list(map(" ".join, answers.LINES)), convert_to_tensor=True)

    assert_cosines(evaluation, *map(embeddings, three))


def assert_cosines(evaluation, reference, *others):
    gaps = [
        1 - torch.cosine_similarity(reference.double(), o.double()).mean().item() for o in others
    ]
    found = [1 - score.cosine for score in (*evaluation.results, evaluation.base)]
    assert (evaluation.task, evaluation.base.kl, evaluation.base.loss) == ("embedding", None, None)
    assert found == pytest.approx(gaps, rel=1e-2) and min(gaps) > 1e-6


def test_a_base_borrows_the_rows_of_new_tokens(tmp_path, texts):
    base = widths.saved(models.build("llama"), tmp_path / "base")  # it lacks some of the words
    tuned = widths.randomised(models.build("llama", vocab_size=widths.VOCABULARY))
    evaluation = lorafold.extract(
        base, widths.saved(tuned, tmp_path / "tuned"), rank=models.HIDDEN, **texts[0]
    ).evaluation
    grown, old = models.load(tmp_path / "tuned", "CausalLM"), models.build("llama").state_dict()
    for name, parameter in grown.named_parameters():
        parameter.data[: len(old[name])] = old[name]
    assert set(evaluation.base.borrowed) == {"model.embed_tokens.weight", "lm_head.weight"}
    assert_evaluation(evaluation, answers.next_tokens, tuned, tuned, grown)


def test_any_number_of_variants_get_their_own_figures(tmp_path, texts):
    base = answers.save_base(tmp_path / "base", "llama")
    models.train(base, tmp_path / "adapter", models.lora(["v_proj"]))
    hints, strengths = parse_hints(None, None, None, None), [n / 4 for n in range(9)]
    model, [(adapter, _)] = open_inputs(base, tmp_path / "adapter", hints, HubAccess())
    options = CalibrationOptions.for_evaluation(texts[0]["evaluate"], None, answers.WINDOW, "cpu")
    first, *others = (evaluating.with_adapters(f"{s}", model, [(adapter, s)]) for s in strengths)
    evaluation = evaluating.Evaluator(options, first, None, None).run(others)
    live, (reference, targets) = (
        with_adapter(base, tmp_path / "adapter"),
        answers.next_tokens(models.load(base, "CausalLM")),
    )
    for strength, score in zip(strengths[1:], evaluation.results, strict=True):
        for layer in (module for module in live.modules() if hasattr(module, "set_scale")):
            layer.set_scale("default", strength)
        assert_figures(score, reference, answers.next_tokens(live)[0], targets)


@pytest.mark.parametrize("seed", range(20))
def test_the_kl_of_any_logits_is_that_of_the_definition(seed):
    draw, generator = random.Random(seed), torch.manual_seed(seed)
    reference = torch.randn(5, 300, generator=generator) * draw.choice([0.1, 3, 60])
    own = reference + torch.randn(5, 300, generator=generator) * draw.choice([0.01, 1, 200])
    own = torch.cat([own, torch.randn(5, draw.choice([0, 4]), generator=generator)], 1)
    (sums := ScoreSums()).add_predictions(reference, own, None)
    log_p, log_q = reference.double().log_softmax(1), own.double().log_softmax(1)[:, :300]
    assert sums.kl == pytest.approx((log_p.exp() * (log_p - log_q)).sum().item(), 1e-2, 1e-9)


@pytest.mark.parametrize("family", ["vit", "whisper"])
def test_a_model_that_text_alone_cannot_run_is_refused_before_any_work(tmp_path, texts, family):
    base, stages = models.save_base(tmp_path / "base", family), []
    models.train(base, tmp_path / "adapter", models.lora(["v_proj"]))
    with pytest.raises(UnsupportedError, match=r"base is \w+, which .* on text alone"):
        lorafold.combine(
            [tmp_path / "adapter"],
            tmp_path / "out",
            progress=lambda *a: stages.append(a),
            **texts[0],
        )
    assert not stages and not (tmp_path / "out").exists()


def test_a_result_that_gives_nan_is_named(tmp_path, texts):
    base, broken = (answers.save_base(tmp_path / name, "llama") for name in ("base", "broken"))
    tensors = models.read_tensors(broken)
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    models.write_tensors(broken, tensors)
    options = CalibrationOptions.for_evaluation(texts[0]["evaluate"], None, answers.WINDOW, "cpu")
    first, second = (evaluating.whole_model("", open_model(p, HubAccess())) for p in (base, broken))
    with pytest.raises(InputError, match="broken gives NaN or infinite values by block 1"):
        evaluating.Evaluator(options, first, None, None).run([second])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("text.txt", " \n", "text.txt holds no text"),
        ("text.txt", "w3\0w4", "text.txt is not UTF-8 text"),
        ("base/modules.json", "[3]", "modules.json is not a list of steps"),
        (
            "base/modules.json",
            json.dumps([{"type": "a.Pooling", "path": "1_Pooling"}]),
            "1_Pooling/config.json is not beside it",
        ),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_output(tmp_path, texts, name, content, words):
    base = answers.save_base(tmp_path / "base", "llama")
    models.train(base, tmp_path / "adapter", models.lora(["v_proj"]))
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=words):
        lorafold.combine([tmp_path / "adapter"], tmp_path / "out", **texts[0])
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, texts):
    base = widths.saved(models.build("llama"), tmp_path / "base")
    models.train(base, tmp_path / "adapter", models.lora(["v_proj"]))
    with pytest.raises(MismatchError, match="pass this model's tokenizer"):
        lorafold.combine([tmp_path / "adapter"], **texts[0])
