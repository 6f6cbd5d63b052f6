"""Hugging Face's files: a checkpoint's folder, and its tokenizer.

A name on the hub stands for one commit in a process, so weights, settings and tokenizer always belong together.
`PromptTokenizer` reads prompts, through transformers. `Tokenizer` is the same vocabulary for catalogs and grammars,
whose texts never hold special tokens.
"""

from static_dist._hub._files import (
    COMPILED_PREFIX,
    SMALL_FILES,
    checkpoint_folders,
    fingerprint,
    local_folder,
    read_settings,
)
from static_dist._hub._prompts import (
    PromptTokenizer,
    checkpoint_tokenizer,
    encode_setting,
    load_prompt_tokenizer,
    require_tokenizer,
)
from static_dist._hub._tokenizer import Tokenizer, load_tokenizer, matching_tokenizer, tokenizer_digest
