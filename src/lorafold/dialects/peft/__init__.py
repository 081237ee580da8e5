"""Reads and writes PEFT's folders: `adapter_config.json` beside `adapter_model.safetensors`."""
