"""Describes the two tokenizers to a draft source whose model does not share the target's."""

from foredraft._drafters.sources.cross_tokenizer import TokenizerPair
from foredraft._runtime.config import DraftConfig, EngineConfig
from foredraft._text.token_bytes import TokenBytes


def tokenizer_pair(config: EngineConfig, draft: DraftConfig) -> TokenizerPair:
    return TokenizerPair(
        TokenBytes(config.tokenizer, config.target.config.vocabulary),
        TokenBytes(draft.tokenizer, draft.checkpoint.config.vocabulary),
        draft.tokenizer.bos_token or min(draft.checkpoint.end_tokens, default=0),
    )
