"""Renders a conversation as transformers does, and says how the reply to it will be written."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from p2pkv_proxy.chat import formats
from p2pkv_proxy.chat.grammar import constrains_calls, reply_constraint
from p2pkv_proxy.chat.history import TemplateTraits, fit_messages, with_known_roles
from p2pkv_proxy.chat.parser import CallSyntax, ReasoningState, ReasoningSyntax, ReplySyntax
from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import NO_PARAMETERS, Constraint, Conversation, Json

_PROBE_FUNCTION = {"name": "probe_tool", "description": "A tool.", "parameters": NO_PARAMETERS}

_compile_call_syntax = cache(CallSyntax)


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """All that a prompt's replies need because of the chat format."""

    constraint: Constraint | None
    syntax: ReplySyntax | None = None  # None if a reply is only text
    marker_tokens: frozenset[int] = frozenset()  # these must reach the parser, even if they are special
    stop_token: int | None = None


class ChatTemplate:
    """A tokenizer's chat template, with its formats of calls and of reasoning. Any thread may call it."""

    def __init__(
        self,
        tokenizer: Any,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        allows_auto_tool_choice: bool = True,
    ) -> None:
        """Takes one of transformers' tokenizers, and the values of the flags."""
        self._tokenizer = tokenizer
        self._allows_auto_tool_choice = allows_auto_tool_choice
        self._splits_plain_chats = reasoning_parser is not None
        source = str(tokenizer.chat_template or "")  # it may be a dict of several templates
        self._has_documents = "documents" in source
        self._reserved_variables = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved_variables.remove("documents")
        self._traits = self._probe(source)
        self._takes_tools = self._traits.lists_tools or bool(formats.detect(formats.TOOL_FORMATS, source))

        self._tool_format = formats.choose(
            formats.TOOL_FORMATS, source, "--tool-call-parser", tool_call_parser
        )
        self._reasoning_format = formats.choose(
            formats.REASONING_FORMATS, source, "--reasoning-parser", reasoning_parser
        )
        self._reasoning = ReasoningSyntax(self._reasoning_format) if self._reasoning_format else None
        self._added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._call_tokens = self._tokens_in(self._tool_format.strings if self._tool_format else [])
        self._reasoning_tokens = self._tokens_in(
            self._reasoning_format.strings if self._reasoning_format else []
        )

    def describe(self) -> str:
        """For the log."""
        calls = self._tool_format.names[0] if self._tool_format else "unknown"
        reasoning = self._reasoning_format.names[0] if self._reasoning_format else "none"
        if not self._takes_tools:
            return f"the chat template has no place for tools, and the format of reasoning is {reasoning}"
        return f"the format of tool calls is {calls}, and that of reasoning is {reasoning}"

    def render(self, conversation: Conversation) -> str:
        """A client's variables may not replace the template or its options."""
        field = conversation.field_name
        if not self._tokenizer.chat_template:
            raise ApiError(400, "this model has no chat template; use /v1/completions", field)
        if reserved := sorted(conversation.template_variables.keys() & self._reserved_variables):
            raise ApiError(400, f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        if conversation.tools and not self._takes_tools:
            message = "this model's chat template has no place for tools; --chat-template names another"
            raise ApiError(400, message, "tools", "unsupported_parameter")
        variables = self._variables(conversation)
        if variables.get("documents") and not self._has_documents:
            message = "this model's chat template has no place for documents"
            raise ApiError(400, message, "documents", "unsupported_parameter")
        if conversation.is_plain_chat:  # its client gets what transformers gives, unless that is an error
            with suppress(ApiError):
                return self._apply(with_known_roles(conversation.messages, self._traits), variables, field)
        messages = fit_messages(conversation, self._traits, self._tool_format, self._reasoning_format)
        return self._apply(messages, variables, field)

    def _apply(self, messages: list[Json], variables: Json, field: str) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(
                400, f"the chat template refused the messages: {str(error)[:500]}", field
            ) from error
        return text

    def plan_reply(self, conversation: Conversation, prompt: str, answer: Constraint | None) -> ReplyPlan:
        """`prompt` is the rendered conversation, and `answer` is the client's constraint."""
        calls = self._call_syntax(conversation, constrains_answer=answer is not None)
        reasoning = self._reasoning
        if reasoning and conversation.is_plain_chat:
            reasoning = reasoning if self._splits_plain_chats or reasoning.format.frames_answer else None
        if calls is None and reasoning is None:
            return ReplyPlan(constraint=answer)
        syntax = ReplySyntax(
            reasoning=reasoning,
            reasoning_state=self._reasoning_state(conversation, prompt),
            calls=calls,
            schemas={tool.name: tool.parameters for tool in conversation.tools},
            allows_several_calls=conversation.tool_choice.allows_several_calls,
        )
        marker_tokens = (self._call_tokens if calls else {}) | (self._reasoning_tokens if reasoning else {})
        return ReplyPlan(
            constraint=reply_constraint(conversation, answer, syntax, marker_tokens),
            syntax=syntax,
            marker_tokens=frozenset(marker_tokens.values()),
            stop_token=self._added_tokens.get(calls.format.stop_token or "") if calls else None,
        )

    def _call_syntax(self, conversation: Conversation, constrains_answer: bool) -> CallSyntax | None:
        if not conversation.callable_tools:
            return None
        if self._tool_format is None:
            message = "the chat template's format of tool calls is unknown; --tool-call-parser names one"
            raise ApiError(400, message, "tools", "unsupported_parameter")
        if conversation.tool_choice.mode == "auto" and not self._allows_auto_tool_choice:
            message = "tool_choice cannot be auto, because this server has --no-enable-auto-tool-choice"
            raise ApiError(400, message, "tool_choice")
        has_grammar = constrains_answer or constrains_calls(conversation)
        return _compile_call_syntax(self._tool_format, has_grammar, constrains_answer)

    def _variables(self, conversation: Conversation) -> Json:
        variables: Json = {
            "add_generation_prompt": conversation.add_generation_prompt,
            "continue_final_message": conversation.continue_final_message,
        }
        if conversation.tools:
            variables["tools"] = [self._definition(tool.definition) for tool in conversation.tools]
        if conversation.documents:
            variables["documents"] = conversation.documents
        enable_thinking = conversation.enable_thinking
        if effort := conversation.reasoning_effort:
            replacements = self._reasoning_format.efforts if self._reasoning_format else None
            variables["reasoning_effort"] = (replacements or {}).get(effort, effort)
            if enable_thinking is None:
                enable_thinking = effort != "none"
        given = conversation.template_variables
        if enable_thinking is not None and not given.keys() & {"enable_thinking", "thinking"}:
            variables |= {"enable_thinking": enable_thinking, "thinking": enable_thinking}
        return variables | given

    def _definition(self, definition: Json) -> Json:
        if not self._traits.needs_whole_definitions:
            return definition
        function = dict(definition["function"])
        function.setdefault("description", "")
        function.setdefault("parameters", NO_PARAMETERS)
        return definition | {"function": function}

    def _reasoning_state(self, conversation: Conversation, prompt: str) -> ReasoningState:
        """The end of the prompt decides, since a template may itself open or close the reasoning."""
        if self._reasoning_format is None:
            return ReasoningState.OVER
        begin = self._reasoning_format.begin
        end = self._reasoning_format.end
        final_text = conversation.messages[-1]["content"] if conversation.continue_final_message else ""
        if prompt.rstrip().endswith(begin) or final_text.rfind(begin) > final_text.rfind(end):
            return ReasoningState.OPEN
        has_closed = prompt.rstrip().endswith(end) and not self._reasoning_format.frames_answer
        return ReasoningState.OVER if has_closed or final_text else ReasoningState.MAY_BEGIN

    def _tokens_in(self, markers: list[str]) -> dict[str, int]:
        """The added tokens that these markers are written with. Some tokenizers add runs of whitespace."""
        return {
            text: token
            for text, token in self._added_tokens.items()
            if len(text.strip()) > 2 and any(text in marker for marker in markers)
        }

    # Finding out what the template does.

    def _probe(self, source: str) -> TemplateTraits:
        def message(role: str, content: str = "text") -> Json:
            return {"role": role, "content": content}

        def tools(function: Json) -> list[Json]:
            return [{"type": "function", "function": function}]

        user = message("user")
        turns = [message("system"), user, message("assistant", "EARLIER"), message("system", "LATER"), user]
        with_developer = self._try_to_render([message("developer", "RULES"), user]) or ""
        with_late_system = self._try_to_render(turns) or ""

        def renders_call(arguments: Json | str, *later_messages: Json) -> bool:
            function = {"name": "probe_tool", "arguments": arguments}
            call = {"id": "a" * 9, "type": "function", "function": function}
            result = message("tool") | {"tool_call_id": call["id"]}
            turns = [user, message("assistant", "") | {"tool_calls": [call]}, result, *later_messages]
            return self._try_to_render(turns, tools(_PROBE_FUNCTION)) is not None

        needs_encoded_arguments = not renders_call({}) and renders_call("{}")
        return TemplateTraits(
            knows_developer_role="developer" in source and "RULES" in with_developer,
            keeps_late_system=with_late_system.find("LATER") > with_late_system.find("EARLIER"),
            needs_encoded_arguments=needs_encoded_arguments,
            allows_user_after_tool=renders_call("{}" if needs_encoded_arguments else {}, user),
            lists_tools="probe_tool" in (self._try_to_render([user], tools(_PROBE_FUNCTION)) or ""),
            needs_whole_definitions=self._try_to_render([user], tools({"name": "probe_tool"})) is None,
        )

    def _try_to_render(self, messages: list[Json], tools: list[Json] | None = None) -> str | None:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # a template is a program, and may raise anything
            return None
        return text
