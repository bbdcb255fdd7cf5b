"""Request fields that change a reply, which vLLM or llama-server has and OpenAI does not."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

# In `Capabilities.forward`, this stands for every field.
ALL_FIELDS = "*"
_OFF: tuple[Any, ...] = (0, "", [], {})
# Each field, with the values besides null that mean "off" and so demand nothing.
ENGINE_DEMANDS: Mapping[str, tuple[Any, ...]] = MappingProxyType(
    {
        **dict.fromkeys(
            (
                *("ignore_eos", "min_tokens", "stop_token_ids", "include_stop_str_in_output"),
                *("grammar", "guided_choice", "guided_regex", "guided_grammar", "structural_tag"),
                *("structured_outputs", "bad_words", "allowed_token_ids", "logits_processors"),
                *("use_beam_search", "repetition_detection", "prompt_logprobs", "n_probs"),
                *("truncate_prompt_tokens", "documents", "chat_template", "prompt_embeds", "echo"),
                *("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "lora"),
                *("n_indent", "return_token_ids", "return_tokens_as_token_ids"),
            ),
            _OFF,
        ),
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (0, 1)),
        **dict.fromkeys(("top_n_sigma", "adaptive_target", "t_max_predict_ms"), (0, -1)),
        **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    }
)
# Other servers' sampling settings, which front ends send by default. The client is told if its
# engine does not get them.
SAMPLER_HINTS = frozenset({"repeat_last_n", "top_a", "samplers", "no_repeat_ngram_size"})
# vLLM's name for a thinking budget, and llama-server's two.
THINKING_BUDGET_FIELDS = (
    "thinking_token_budget",
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
)


def demanded(extra: Mapping[str, Any]) -> frozenset[str]:
    """Return the fields that an engine must support in order to be given the request."""
    return frozenset(
        name
        for name, value in extra.items()
        if value is not None and value not in ENGINE_DEMANDS.get(name, (value,))
    )


def forwarded(extra: Mapping[str, Any], forward: frozenset[str]) -> dict[str, Any]:
    """Return the fields that are passed to an engine with this `Capabilities.forward`."""
    # In a multipart form, a list's name ends in "[]".
    return {
        name: value
        for name, value in extra.items()
        if ALL_FIELDS in forward or name in forward or name.removesuffix("[]") in forward
    }
