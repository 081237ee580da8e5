"""Knows what an inference server loads, and brings a PEFT adapter within that."""
