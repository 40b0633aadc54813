"""Chooses the source for a head's kind."""

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._drafters.sources.base import AnyModelSource
from foredraft._drafters.sources.heads.base import HeadRunner
from foredraft._drafters.sources.heads.block import DirectSource, MaskedBlockSource
from foredraft._drafters.sources.heads.levels import PairTables
from foredraft._drafters.sources.heads.stepwise import StepwiseSource
from foredraft._models.heads.base import HeadConfig
from foredraft._models.heads.dflash import DFlashConfig
from foredraft._models.heads.medusa import MedusaConfig
from foredraft._types.options import Acceptance


def head_source(runner: HeadRunner, head: Checkpoint, rule: Acceptance) -> AnyModelSource:
    config = head.config
    if isinstance(config, DFlashConfig):
        pairs = PairTables(config, head.tensors) if config.pair_scores else None
        return MaskedBlockSource(runner, config, rule, pairs)
    if isinstance(config, MedusaConfig):
        return DirectSource(runner, config, rule, config.branches)
    assert isinstance(config, HeadConfig)
    return StepwiseSource(runner, config, rule)
