"""Folders with the configuration of a tiny Hugging Face model, and no weights."""

import transformers as hf

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_STEADY = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TEXT = {"vocab_size": 32, "max_position_embeddings": 16}
_WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 6, "num_mel_bins": 4}
_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_SIZES, **_TEXT, num_key_value_heads=1),
    "tied": lambda: hf.LlamaConfig(**_SIZES, **_TEXT, tie_word_embeddings=True),
    "mixtral": lambda: hf.MixtralConfig(**_SIZES, **_TEXT, num_key_value_heads=2, num_local_experts=4),
    "bert": lambda: hf.BertConfig(**_SIZES, **_TEXT, **_STEADY, tie_word_embeddings=False),
    "t5": lambda: hf.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, vocab_size=32),
    "vit": lambda: hf.ViTConfig(**_SIZES, **_STEADY, image_size=8, patch_size=4, num_labels=3),
    "whisper": lambda: hf.WhisperConfig(**_WHISPER, architectures=["WhisperForConditionalGeneration"]),
    "speech": hf.Wav2Vec2Config,
}


def folder(parent, name):
    _CONFIGS[name]().save_pretrained(parent / name)
    return str(parent / name)
