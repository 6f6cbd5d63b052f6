"""Hugging Face's files: a checkpoint's folder, and its tokenizer.

A name on the hub stands for one commit until `forget_files`, so weights, settings and tokenizer belong together.
`PromptTokenizer` reads prompts, through transformers. `Tokenizer` is the same vocabulary for catalogs and grammars,
whose texts never hold special tokens.
"""

from static_dist._hub._files import (
    COMPILED_PREFIX,
    SMALL_FILES,
    checkpoint_folders,
    digest_files,
    embedder_files,
    fingerprint,
    local_folder,
    model_files,
    read_settings,
)
from static_dist._hub._prompts import (
    TRAINED_FOR,
    PromptTokenizer,
    checkpoint_tokenizer,
    encode_setting,
    load_prompt_tokenizer,
    require_tokenizer,
)
from static_dist._hub._tokenizer import (
    Tokenizer,
    forget_files,
    load_tokenizer,
    matching_tokenizer,
    tokenizer_digest,
)
