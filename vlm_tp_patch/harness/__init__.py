"""The regression harness. These names are public; see docs/verify.md."""

from .answers import Answer, Prompt, compare_logprobs, compare_tokens
from .process import RunFailed
from .runners import HfRunner, VllmRunner

__all__ = ["Answer", "HfRunner", "Prompt", "RunFailed", "VllmRunner", "compare_logprobs", "compare_tokens"]
