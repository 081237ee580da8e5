"""A program that runs llama.cpp's own converter, from the checkout that its argument names.

It is a process of its own, since the checkout brings another release of the gguf package. Each line
of its input is a job, and it answers each with a line. The models get a vocabulary of bytes.
"""

import json
import sys
import traceback
from pathlib import Path


def add_vocabulary(writer, size):
    """Three special tokens, the 256 bytes, and fillers."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"<filler{n}>" for n in range(size - len(tokens))])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [5] * (size - len(tokens)))
    writer.add_token_scores([0.0] * size)


def convert(folder, output, options):
    import conversion
    import gguf
    import torch

    config = conversion.ModelBase.load_hparams(folder, False)
    name = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
    with torch.inference_mode():
        kind = conversion.get_model_class(name)
        kind.no_mtp = kind.supports_mtp_export  # transformers builds no such layers
        model = kind(folder, gguf.LlamaFileType.ALL_F32, output, eager=True, **options)
        model = getattr(model, "impl", model)
        model.hparams.setdefault("rotary_pct", 0.25)  # GPT-NeoX's, which transformers renames
        model.set_vocab = lambda: add_vocabulary(model.gguf_writer, model.hparams["vocab_size"])
        model.write()


if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        folder, output, options = json.loads(line)
        try:
            error = convert(Path(folder), Path(output), options)
        except Exception:
            error = traceback.format_exc()
        print(json.dumps(error), file=answers, flush=True)
