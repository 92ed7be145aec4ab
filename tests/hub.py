"""Pretrained models, which tests skip where they cannot be had."""

import functools

import pytest


@functools.cache
def why_no_hub():
    """One quick question, since loading a model without a network retries for minutes."""
    import huggingface_hub

    try:
        huggingface_hub.get_hf_file_metadata(
            huggingface_hub.hf_hub_url("openai-community/gpt2", "config.json"), timeout=10
        )
    except Exception as error:  # each version of the client has its own
        return f"the model hub cannot be reached: {error}"
    return None


def load(kind, name, **options):
    try:
        return kind.from_pretrained(name, local_files_only=why_no_hub() is not None, **options)
    except OSError as error:
        pytest.skip(why_no_hub() or f"{name} cannot be loaded: {error}")
