"""Loads a checkpoint, or an adapter with its base model, as a PyTorch model. It runs no code from either."""

import itertools
import os
import warnings
from pathlib import Path

import torch
import transformers

from static_dist._base import optional
from static_dist._hub import COMPILED_PREFIX, checkpoint_folders, read_settings


def load_model(name: str | os.PathLike[str], dtype: str) -> torch.nn.Module:
    """The model, on PyTorch's GPU if it has one."""
    folder, adapter = checkpoint_folders(name, weights=True, pickles=True)
    model = _whole_model(folder, dtype)
    if (
        adapter is not None and adapter != folder
    ):  # transformers itself applies one that lies beside its model
        model = _with_adapter(model, adapter)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _whole_model(folder: Path, dtype: str) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        trust_remote_code=False,
        output_loading_info=True,
        key_mapping={
            f"^{COMPILED_PREFIX}": "",
            COMPILED_PREFIX: "",
        },  # the whole model may be compiled, and its layers too
    )
    if missing := sorted(report["missing_keys"]):  # transformers would go on with random ones
        raise ValueError(
            f"the checkpoint {folder} lacks the weight {missing[0]}, which {type(model).__name__} needs"
        )
    return model


def _with_adapter(base: transformers.PreTrainedModel, folder: Path) -> torch.nn.Module:
    peft = optional("peft", "torch")
    old_size = len(base.get_input_embeddings().weight)
    size = _vocab_size(base, folder)
    if size != old_size:
        base.resize_token_embeddings(size, mean_resizing=False)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            layer.weight.data[old_size:] = torch.nan  # to show any row that the adapter does not set
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu")
    except (RuntimeError, UserWarning, ValueError) as error:
        raise ValueError(f"the adapter {folder} does not fit its base model: {error!s:.500}") from None
    if size > old_size:
        with torch.no_grad():
            embedded = model.get_input_embeddings()(torch.arange(old_size, size))
            output_layer = model.get_output_embeddings()
            logits = output_layer(embedded.new_ones(1, output_layer.weight.shape[1]))
        if embedded.isnan().any() or logits.isnan().any():
            raise ValueError(
                f"the adapter {folder} adds tokens, but lacks their embeddings or their rows of the output layer; "
                "train it with both layers in modules_to_save"
            )
    return model


def _vocab_size(base: transformers.PreTrainedModel, folder: Path) -> int:
    """An adapter that added tokens holds an embedding or an output layer with a row for each, or lists them."""
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [name for name, module in base.named_modules() if module in layers]
    endings = tuple(f".{name}{part}.weight" for name in names for part in ("", ".base_layer", ".lora_B"))
    for name, weight in optional("peft", "torch").load_peft_weights(str(folder), device="cpu").items():
        if name.endswith(endings):
            return len(weight)
    listed = read_settings(folder / "adapter_config.json").get("trainable_token_indices") or []
    tokens = itertools.chain(*listed.values()) if isinstance(listed, dict) else listed
    return max([len(layers[0].weight), *(token + 1 for token in tokens)])
