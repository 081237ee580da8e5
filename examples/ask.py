"""Ask a chat model one question, and say whether it ended its answer by itself."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

MOST_TOKENS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's folder, or its name on the Hub")
    parser.add_argument("question")
    arguments = parser.parse_args()

    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    chat = [{"role": "user", "content": arguments.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)
    answer = tokens[0, prompt["input_ids"].shape[1] :]

    print(tokenizer.decode(answer, skip_special_tokens=True).strip())
    ending = "stopped by itself" if len(answer) < MOST_TOKENS else "cut off"
    print(f"[{ending} after {len(answer)} tokens]")


if __name__ == "__main__":
    main()
