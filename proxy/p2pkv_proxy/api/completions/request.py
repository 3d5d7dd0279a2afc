"""Translates a body to the neutral request, and refuses fields that contradict each other."""

from itertools import pairwise
from typing import cast

from msgspec import structs

from p2pkv.protocol.requests import Beams
from p2pkv_proxy.api.completions.bodies import (
    AllowedChoice,
    BaseBody,
    ChatBody,
    ChatMessage,
    CompletionBody,
    NamedChoice,
    ResponseFormat,
)
from p2pkv_proxy.api.constraints import one_constraint
from p2pkv_proxy.api.sampling import read_sampling
from p2pkv_proxy.api.tools import check_tools, decode_arguments, tool_of
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import (
    ANY_OBJECT,
    Constraint,
    Conversation,
    GenerationRequest,
    Json,
    Prompt,
    ToolChoice,
)

BEAM_FIELDS = ("length_penalty", "early_stopping", "beam_search_diversity_rate", "beam_width_array")


def read_completion(body: CompletionBody) -> GenerationRequest:
    prompt = body.prompt
    is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = cast(list[Prompt], [prompt] if is_one_prompt else prompt)
    return _read(body, prompts, body.add_special_tokens, body.logprobs, body.echo)


def read_chat(body: ChatBody) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    messages = list(map(_for_template, body.messages))
    decode_arguments(messages)
    conversation = Conversation(
        messages=messages,
        tools=[tool_of(tool.definition) for tool in body.tools],
        tool_choice=_tool_choice(body),
        documents=body.documents,
        reasoning_effort=body.reasoning_effort,
        enable_thinking=body.enable_thinking,
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        is_plain_chat=not body.tools and body.reasoning_effort is None and body.enable_thinking is None,
    )
    check_tools(conversation.tools, conversation.tool_choice)
    num_logprobs = body.top_logprobs if body.logprobs else None
    return _read(body, conversation, body.add_special_tokens, num_logprobs, echo=False)


def _read(
    body: BaseBody,
    model_input: Conversation | list[Prompt],
    add_special_tokens: bool,
    num_logprobs: int | None,
    echo: bool,
) -> GenerationRequest:
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if max_tokens == 0 and not echo:
        raise ApiError(400, "max_tokens must be at least 1, unless echo is set", "max_tokens")
    if body.prompt_logprobs is not None and body.stream:
        raise ApiError(400, "prompt_logprobs cannot be streamed", "prompt_logprobs")
    stop = [body.stop] if isinstance(body.stop, str) else body.stop
    template = read_sampling(body, stop if body.stop else [], "stop")
    beams = _beams(body)
    counts = [count for count in (num_logprobs, body.prompt_logprobs) if count is not None]
    template = structs.replace(
        template,
        n=body.n,
        sampling=structs.replace(template.sampling, temperature=0.0) if beams else template.sampling,
        beams=beams,
        logprobs=max(counts, default=None),
        score_prompt=(echo and num_logprobs is not None) or body.prompt_logprobs is not None,
        prompt_only=max_tokens == 0,
    )
    return GenerationRequest(
        input=model_input,
        template=template,
        constraint=_constraint(body),
        seed=body.seed,
        max_tokens=max_tokens,
        add_special_tokens=add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        echo=echo,
        skip_special_tokens=body.skip_special_tokens,
        include_stop_text=body.include_stop_str_in_output,
        num_logprobs=num_logprobs,
        num_prompt_logprobs=body.prompt_logprobs,
    )


def _for_template(message: ChatMessage) -> Json:
    text = "\n".join(part.text for part in message.content or [])
    others = {name: value for name, value in (message.model_extra or {}).items() if value not in (None, [])}
    # Clients and templates each know the reasoning by one of two names.
    if isinstance(reasoning := others.get("reasoning_content") or others.get("reasoning"), str):
        others |= {"reasoning_content": reasoning, "reasoning": reasoning}
    return {"role": message.role, "content": text, **others}


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, NamedChoice):
        return ToolChoice(
            mode="required", names=frozenset([choice.function.name]), allows_several_calls=False
        )
    if isinstance(choice, AllowedChoice):
        return ToolChoice(
            mode=choice.allowed_tools.mode,
            names=frozenset(tool.function.name for tool in choice.allowed_tools.tools),
            allows_several_calls=body.parallel_tool_calls,
        )
    return ToolChoice(mode=choice, allows_several_calls=body.parallel_tool_calls)


def _constraint(body: BaseBody) -> Constraint | None:
    outputs = body.structured_outputs
    return one_constraint(
        [
            ("response_format", "json", _schema_of(body.response_format)),
            ("structured_outputs.json", "json", outputs.json_),
            ("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("guided_json", "json", body.guided_json),
            ("guided_regex", "regex", body.guided_regex),
            ("guided_choice", "choice", body.guided_choice),
            ("guided_grammar", "grammar", body.guided_grammar),
        ]
    )


def _schema_of(response_format: ResponseFormat) -> Json | None:
    json_schema = response_format.json_schema
    if (response_format.type == "json_schema") != (json_schema is not None):
        raise ApiError(400, "response_format: json_schema goes with the type json_schema", "response_format")
    if response_format.type == "text":
        return None
    if json_schema is None or json_schema.schema_ is None:
        return ANY_OBJECT
    return json_schema.schema_


def _refuse_beam_fields(body: BaseBody) -> None:
    for name in BEAM_FIELDS:
        if getattr(body, name) != type(body).model_fields[name].default:
            raise ApiError(400, f"{name} needs use_beam_search", name)
    if body.best_of not in (None, body.n):
        raise ApiError(400, "best_of needs use_beam_search", "best_of")


def _beams(body: BaseBody) -> Beams | None:
    width = body.best_of or body.n
    if not body.use_beam_search:
        _refuse_beam_fields(body)
        return None
    if width < body.n:
        message = f"best_of ({width}) is the beam width, and must be at least n ({body.n})"
        raise ApiError(400, message, "best_of")
    if body.temperature not in (0, 1):
        raise ApiError(400, "beam search scores raw log-probs, so temperature must be 0 or 1", "temperature")
    sampling_fields = {"top_p": body.top_p != 1, "top_k": body.top_k > 0, "min_p": body.min_p > 0}
    for name, is_set in sampling_fields.items():
        if is_set:
            raise ApiError(400, f"beam search does not sample, so it cannot honour {name}", name)
    widths = body.beam_width_array or [width]
    if any(later < earlier for earlier, later in pairwise(widths)):
        raise ApiError(400, "beam_width_array must not narrow", "beam_width_array")
    if widths[-1] != width:
        raise ApiError(400, f"beam_width_array must end at the beam width, {width}", "beam_width_array")
    return Beams(
        widths=widths,
        length_penalty=body.length_penalty,
        early_stopping=body.early_stopping,
        diversity_rate=body.beam_search_diversity_rate,
    )
