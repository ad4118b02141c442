"""Hugging Face's decoder-only models, as the shapes and the parameters of a `Transformer`."""
