"""Describes the two tokenizers to a draft source whose model does not share the target's."""

from foredraft._drafters.sources.cross_tokenizer import TokenizerPair
from foredraft._runtime.config import EngineConfig
from foredraft._runtime.drafts import DraftConfig
from foredraft._text.tokenizer_description import TokenizerDescription


def tokenizer_pair(config: EngineConfig, draft: DraftConfig) -> TokenizerPair:
    target = TokenizerDescription.of(config.tokenizer, config.target.config.vocabulary)
    return TokenizerPair.of(target, draft.tokenizer, draft.checkpoint)
