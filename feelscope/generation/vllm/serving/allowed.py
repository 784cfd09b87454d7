"""The routes and request fields that a client may use. All others are refused."""

from collections.abc import Collection
from typing import Any

# Those that generate are all watched. vLLM's others would not be, or they change the server.
ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/models",
    "/tokenize",
    "/detokenize",
    "/health",
    "/metrics",
    "/version",
)
# Among those left out, beam search and a prompt's logprobs show what would follow with no token
# read, a chat template is code, and the transfer parameters name other servers.
_FIELDS = """
    model messages prompt suffix input instructions documents user metadata safety_identifier
    add_generation_prompt add_special_tokens chat_template_kwargs continue_final_message
    truncate_prompt_tokens truncation truncation_side
    tools tool_choice parallel_tool_calls max_tool_calls response_format structured_outputs text
    reasoning reasoning_effort include_reasoning thinking_token_budget
    n seed temperature top_k top_p min_p frequency_penalty presence_penalty repetition_penalty
    logit_bias allowed_token_ids bad_words watermarking
    max_tokens max_completion_tokens max_output_tokens min_tokens ignore_eos stop stop_token_ids
    stream stream_options stream_interval echo include logprobs top_logprobs logprob_token_ids
    include_stop_str_in_output skip_special_tokens spaces_between_special_tokens
    return_token_ids return_tokens_as_token_ids return_prompt_text
    cache_salt prompt_cache_key prompt_cache_options prompt_cache_retention
    priority request_id service_tier session_id store
"""
FIELDS = frozenset(_FIELDS.split())


def refused_field(request: Any, stop_ids: Collection[int]) -> str | None:
    """A field of vLLM's that the request may not set. vLLM ignores those that it does not know."""
    for name, field in type(request).model_fields.items():
        default = field.get_default(call_default_factory=True)
        if name not in FIELDS and getattr(request, name) not in (default, None, {}):
            return str(name)
    # A stop token is the only one that goes out with no reading.
    return None if set(request.stop_token_ids or ()) <= set(stop_ids) else "stop_token_ids"
