"""Weights from the model hub."""

import pytest


def resnet_weights(layers):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from safetensors.torch import load_file

    try:
        return load_file(hf_hub_download(f"timm/resnet{layers}.a1_in1k", "model.safetensors"))
    except LocalEntryNotFoundError:
        pytest.skip("the weights are not cached, and the model hub cannot be reached")
