"""Trainers that save loralib's keys, `P.lora_A` and `P.lora_B`, told apart by their modules."""
