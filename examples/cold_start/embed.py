"""Item text to unit vectors, by a pretrained sentence encoder in ONNX."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tqdm import trange

_BATCH = 64
_MAX_TOKENS = 64


def embed(texts: Sequence[str], encoder: str) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(encoder, "tokenizer.json"))
    tokenizer.enable_truncation(_MAX_TOKENS)
    tokenizer.enable_padding()
    session = onnxruntime.InferenceSession(hf_hub_download(encoder, "onnx/model.onnx"))
    order = np.argsort([len(text) for text in texts])  # similar lengths pad least
    vectors = []
    for start in trange(0, len(texts), _BATCH, desc="embedding"):
        batch = tokenizer.encode_batch([texts[row] for row in order[start : start + _BATCH]])
        ids = np.array([text.ids for text in batch])
        real = np.array([text.attention_mask for text in batch])
        states = session.run(None, {"input_ids": ids, "attention_mask": real, "token_type_ids": 0 * ids})[0]
        vectors.append(states.sum(1, where=real[..., None] == 1))
    pooled = np.concatenate(vectors)[np.argsort(order)]
    return {"vectors": pooled / np.linalg.norm(pooled, axis=1, keepdims=True)}
