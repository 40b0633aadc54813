"""The library's entry points: LLM and AsyncLLM, and the files of prompts that feed them."""
