"""Which of transformers' architectures allow which shortcuts, by their `model_type`."""

# In these, a token's place enters only through `position_ids` and the attention mask, so beams can be laid
# side by side in one sequence. Others use a key's index in the cache (ALiBi, local attention), or a recurrence.
SHARING_TYPES = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "smollm3",
)
# In these, whatever follows the output layer (scaling, soft-capping) treats each logit alone.
PLAIN_OUTPUT_TYPES = (*SHARING_TYPES, "t5", "mt5")
# These keep part of their state outside the cache, where it cannot follow the beams, so they run without one.
STATE_IN_MODULES_TYPES = ("recurrent_gemma",)
