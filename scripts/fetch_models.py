"""Puts the pretrained models that the tests use (900 MB) into Hugging Face's cache."""

import sys

MODELS = ("google-t5/t5-small", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")

if __name__ == "__main__":
    from elf.errors import ConfigError
    from elf.recipes.text.pretrained import PretrainedModel

    try:
        for model in MODELS:
            for file in FILES:
                PretrainedModel(model, "").file(file)
    except ConfigError as error:
        sys.exit(f"{error} The tests that need it will skip.")
