"""One entry of --methods, from which the report opens engines of its own."""

from dataclasses import dataclass, replace

from foredraft._api.llm import LLM
from foredraft._runtime.config import EngineConfig, resolve_config
from foredraft._types.options import EngineOptions, SamplingParams, Speculation


@dataclass(frozen=True)
class BenchMethod:
    model: str
    speculation: Speculation
    options: EngineOptions
    temperature: float | None = None  # If set, it overrides the shared temperature.

    def open_uncached(self, trace: str | None = None) -> LLM:
        """Opens an engine that has no prefix cache and leaves the method's own trace alone.

        The report repeats its prompts, and a prefix cache would remember them and their answers.
        """
        options = replace(self.options, prefix_cache_tokens=0, trace=trace)
        return LLM(self.model, speculation=self.speculation, **vars(options))

    def sampling(self, shared: SamplingParams) -> SamplingParams:
        return shared if self.temperature is None else replace(shared, temperature=self.temperature)

    def resolve(self) -> EngineConfig:
        return resolve_config(self.model, self.speculation, self.options)
