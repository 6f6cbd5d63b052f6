"""Tiny tokenizers in the styles of four families, with added tokens saved in each way that transformers has had."""

import io
import json

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

CORPUS = [
    "The user bought a comb, and then 12 soaps. Next:",
    "system assistant user\nwhat is next? Oslo, Lima",
]
CODES = ["<a_10>", "<a_2>", "<b_0>", "<b_1>"]
WRAPPERS = ["<|sid_begin|>", "<|sid_end|>"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% if enable_thinking is false %}next{% endif %}{% endif %}"
)
LAYOUTS = ["both files", "settings only", "added_tokens.json", "no tokenizer.json", "transformers 5"]


def _sentencepiece(kind, **options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=written, model_type=kind, hard_vocab_limit=False,
        normalization_rule_name="identity", num_threads=1, minloglevel=2, **options,
    )  # fmt: skip
    return written.getvalue()


def llama2(folder):
    special = ["<unk>", "<s>", "</s>"]
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    alphabet = [chr(byte) for byte in range(33, 127)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=130, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    library.train_from_iterator(" ".join(CORPUS).split(" "), trainer)
    library.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    library.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    if folder:
        (folder / "tokenizer.model").write_bytes(_sentencepiece("bpe", vocab_size=300, byte_fallback=True))
    return library, "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "eos_token": "</s>"}


def _byte_level(special):
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(CORPUS, 290, 1, False)
    library.add_special_tokens(special)
    return tokenizers.Tokenizer.from_str(library.to_str())


def llama3(folder):
    begin, end = "<|begin_of_text|>", "<|eot_id|>"
    library = _byte_level([begin, end])
    library.post_processor = processors.TemplateProcessing(f"{begin} $A", None, [(begin, 290)])
    return (
        library,
        "llama",
        {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": begin, "eos_token": end},
    )


def qwen(folder):
    library = _byte_level(["<|endoftext|>", "<|im_end|>"])
    library.normalizer = normalizers.NFC()
    if folder:
        library.model.save(str(folder))
    return library, "qwen2", {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}


def t5(folder):
    words = ["▁", *(f"▁{word}" for word in sorted({*" ".join(CORPUS).split()}))]
    pieces = ["<pad>", "</s>", "<unk>", *words, *map(chr, range(33, 127))]
    library = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    library.add_special_tokens(pieces[:3])
    library.pre_tokenizer = pre_tokenizers.Metaspace()
    library.decoder = decoders.Metaspace()
    library.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    if folder:
        special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        (folder / "spiece.model").write_bytes(_sentencepiece("unigram", vocab_size=60, **special))
    return library, "t5", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, "eos_token": "</s>"}


def write(folder, style, layout, **more_settings):
    """A style writes its own vocabulary files if it is given a folder. Llama 3 has none but tokenizer.json."""
    folder.mkdir(exist_ok=True)
    library, model_type, settings = style(folder if layout == "no tokenizer.json" else None)
    settings |= {"chat_template": TEMPLATE, **more_settings}
    pieces = [sentencepiece.SentencePieceProcessor(str(file)) for file in folder.glob("*.model")]
    if not any(folder.iterdir()):
        library.save(str(folder / "tokenizer.json"))
    library.add_tokens(CODES)
    library.add_special_tokens(WRAPPERS)
    added = library.get_added_tokens_decoder()
    if pieces:
        new = [token for _, token in sorted(added.items()) if token.content in CODES + WRAPPERS]
        added = dict(enumerate(new, len(pieces[0])))
    if layout in ("added_tokens.json", "no tokenizer.json"):
        _write_json(folder / "added_tokens.json", {token.content: number for number, token in added.items()})
        _write_json(folder / "special_tokens_map.json", {"additional_special_tokens": WRAPPERS})
    if layout != "added_tokens.json":
        settings["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added.items()}
    if layout in ("both files", "transformers 5"):
        library.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", settings)
    _write_json(folder / "config.json", {"model_type": model_type})
    if layout == "transformers 5":
        reference(folder).save_pretrained(folder)
    return folder


def reference(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def _write_json(path, value):
    path.write_text(json.dumps(value))
