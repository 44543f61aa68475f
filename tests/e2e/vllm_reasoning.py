"""Loaded into vLLM by its own flag, to make SmolLM2 a model that reasons."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser


@ReasoningParserManager.register_module("until-question")
class UntilQuestion(DeepSeekR1ReasoningParser):
    """All up to a question mark is reasoning, unless the prompt has one."""

    start_token = "<reponame>"
    end_token = "?"
