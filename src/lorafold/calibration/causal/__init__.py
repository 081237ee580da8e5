"""Runs any causal language model of transformers, with one block's weights in memory."""
