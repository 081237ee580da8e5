"""Tiny models of every architecture that shrink knows, and ways to run and pad them."""

import random

import diffusers
import torch
import transformers as t
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCABULARY = 67
LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
RELATIVES = ("gemma", "gemma2", "gemma3_text", "phi3", "olmo", "olmo2", "olmo3")


def randomised(model, seed=0):
    """Gains and biases too, whose initial ones and zeros would hide mistakes."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(0, 0.15)
            if parameter.ndim == 1 and name.endswith("weight"):
                parameter.add_(1)
    return model.eval()


def transformer(kind, auto=None, **settings):
    """By default 48 wide, with 6 heads and 80 units."""
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2}
    sizes |= {"n_inner" if kind == "gpt2" else "intermediate_size": 80}
    if kind == "vit":
        sizes |= {"image_size": 8, "patch_size": 4}
    else:
        sizes |= {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 1}
        sizes |= {"max_position_embeddings": 64}
    if kind in RELATIVES:
        sizes |= {"pad_token_id": 0}
    if kind in LLAMAS + RELATIVES:
        sizes |= {"num_key_value_heads": 3, "head_dim": 8, "rms_norm_eps": 0.01}
    heads = {"bert": t.AutoModelForPreTraining, "vit": t.AutoModelForImageClassification}
    config = t.AutoConfig.for_model(kind, **sizes | settings)
    return randomised((auto or heads.get(kind, t.AutoModelForCausalLM)).from_config(config))


def pixart(**settings):
    """By default 72 wide, as 4 heads of 18."""
    sizes = {"num_attention_heads": 4, "attention_head_dim": 18, "cross_attention_dim": 72}
    sizes |= {"num_layers": 2, "caption_channels": 20, "sample_size": 8}
    return randomised(diffusers.PixArtTransformer2DModel(**sizes | settings))


def tokenizer():
    words = {f"w{number}": number for number in range(VOCABULARY)}
    core = Tokenizer(models.WordLevel(words, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    return t.PreTrainedTokenizerFast(tokenizer_object=core)


def words(count=2100, seed=0):
    choices = random.Random(seed)
    return [f"w{choices.randrange(2, VOCABULARY)}" for _ in range(count)]


def saved(model, folder):
    """With a tokenizer that AutoTokenizer loads for any model type."""
    model.save_pretrained(folder)
    if isinstance(model, t.PreTrainedModel):
        tokenizer().save_pretrained(folder)
    return folder


def loaded(like, folder):
    model, info = type(like).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.float().eval()


@torch.no_grad()
def outputs(model):
    torch.manual_seed(1)
    if isinstance(model, diffusers.ModelMixin):
        caption = model.config.caption_channels or model.config.cross_attention_dim
        sizes = {"resolution": torch.rand(2, 2) * 9, "aspect_ratio": torch.rand(2, 1)}
        latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 5, caption)
        return model(latents, text, torch.tensor([3, 700]), added_cond_kwargs=sizes).sample
    if model.config.model_type == "vit":
        return model(torch.randn(2, 3, 8, 8))[0]
    return model(torch.randint(VOCABULARY, (2, 20)))[0]


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def unseen_divergence(original, folder):
    """The KL divergence on new text, by transformers and float64."""
    lines = [" ".join(words(15, seed)) for seed in range(1, 65)]
    tokens = torch.tensor(tokenizer()(lines)["input_ids"])
    with torch.no_grad():
        both = original, loaded(original, folder)
        log_p, log_q = (model(tokens)[0].double().log_softmax(-1) for model in both)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()
