"""The second standard test model: tiny, but shaped like the models that people run today.

Like Qwen, it has a vocabulary of 150,000, tags that are single tokens, a context of 131,072, and a
repetition penalty and top-p by default. To write it to a folder, for the soak benchmark:

    PYTHONPATH=tests python -m support.modern FOLDER
"""

import sys
from functools import cache
from pathlib import Path
from random import Random
from string import ascii_lowercase, ascii_uppercase

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from support.checkpoints import edit_tensors, random_checkpoint, write_json

VOCABULARY = 150_000
CONTEXT = 131_072
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# These are added tokens too, but they appear in decoded text.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
FIRST_ADDED = 149_700  # As in Qwen, the model's last ids stand for no token.
ID_OF = {text: id_ for id_, text in enumerate(SPECIALS + TAGS, FIRST_ADDED)}
END_OF_TURN = ID_OF["<|im_end|>"]
DEFAULTS = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05}

TEMPLATE = """\
{% if tools %}<|im_start|>system
Call these inside <tool_call></tool_call> tags:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

_SETTINGS = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "eos_token_id": END_OF_TURN,
}
# Each digit is a token of its own, so a text of digits has the most tokens for its length.
_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"
_SPACE, _NEWLINE = "\u0120", "\u010a"  # As byte-level BPE spells them.


def _merges():
    """Runs of up to 128 spaces, punctuation as JSON has it, and then words of random letters."""
    merges = [(_SPACE * 2**power,) * 2 for power in range(7)]
    marks = '",:{}[].<>/-_'
    merges += [(first, second) for first in _SPACE + marks for second in marks + _NEWLINE]
    rng, stems = Random(0), [_SPACE] * 20 + list(ascii_lowercase + ascii_uppercase)
    known = set()
    while 256 + len(merges) < FIRST_ADDED:
        stem, letter = rng.choice(stems), rng.choice(ascii_lowercase)
        if len(stem) < 9 and stem + letter not in known:
            merges.append((stem, letter))
            known.add(stem + letter)
            stems.append(stem + letter)
    return merges


@cache
def make_tokenizer(tags=tuple(TAGS)):
    merges = _merges()
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


def modern_checkpoint(folder, *, noise=0.0, tags=tuple(TAGS), **settings):
    """With `noise`, it can be the draft of the model without."""
    random_checkpoint(folder, noise=noise, dtype="bf16", **_SETTINGS | settings)

    def sharpen(tensors):
        # As in a trained model, a few tokens then take most of the probability. Tags and the end
        # of the turn each come up about once in a hundred tokens.
        tensors["lm_head.weight"] *= 2
        tensors["lm_head.weight"][END_OF_TURN : FIRST_ADDED + len(ID_OF)] *= 1.75

    edit_tensors(folder, sharpen)
    make_tokenizer(tags).save(str(folder / "tokenizer.json"), pretty=False)
    tokenizer_config = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", tokenizer_config)
    write_json(folder / "generation_config.json", DEFAULTS | {"eos_token_id": END_OF_TURN})
    return folder


if __name__ == "__main__":
    modern_checkpoint(Path(sys.argv[1]))
