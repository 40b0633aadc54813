"""The table of model families. Its entries are defined in `publishers`."""

from foredraft._checkpoint.publishers import (
    gemma,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    qwen,
)

# The keys are the values of model_type in config.json.
FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
    "gpt2": gpt2.GPT2,
    "gpt_oss": gpt_oss.GPT_OSS,
    "smollm3": llama.SMOLLM3,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "lfm2": lfm2.LFM2,
}

# Models that also read images or audio keep their text model's settings in text_config. These are
# their types, each with its text model's type for a text_config that names none.
MULTIMODAL = {
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
}
