"""Where the proxy expects later prompts to part from a chat's, and what a worker keeps for them."""

from dataclasses import replace

import pytest

from p2pkv_proxy.api.completions.reply import CHAT_COMPLETIONS
from tests.support.chat_formats import DROPS_OLD_REASONING, LIMITS, TOOLS, preparer

SYSTEM = {"role": "system", "content": "Réponds en français. 世界"}
QUESTION = {"role": "user", "content": "Weather?"}
CALL = {"id": "a", "type": "function", "function": {"name": "get", "arguments": "{}"}}
STEP = [
    {"role": "assistant", "content": "", "reasoning_content": "I need a tool.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Sunny."},
]


def prepare(messages, source=DROPS_OLD_REASONING, needs_branch_points=True, **fields):
    """Returns the prompt and its branch points."""
    limits = replace(LIMITS, needs_branch_points=needs_branch_points)
    prepared = preparer(source=source).prepare(CHAT_COMPLETIONS, {"messages": messages} | fields, limits)
    return prepared.prompts[0], prepared.request.template.branch_points


@pytest.mark.parametrize("num_steps", [0, 1, 3])
def test_each_kind_of_later_prompt_parts_just_after_a_branch_point(num_steps):
    messages = [SYSTEM, QUESTION, *STEP * num_steps]
    prompt, points = prepare(messages, tools=TOOLS)
    assert prepare(messages, needs_branch_points=False, tools=TOOLS) == (prompt, None)
    answer = {"role": "assistant", "content": "Fine.", "reasoning_content": "Done."}
    later_chats = [SYSTEM, {"role": "user", "content": "Hi."}], [*messages, answer, QUESTION], messages + STEP
    for later in later_chats:
        later_prompt, _ = prepare(later, tools=TOOLS)
        num_shared = [a == b for a, b in zip(prompt, later_prompt, strict=False)].index(False)
        best = max(point for point in points if point <= num_shared)
        assert num_shared - best <= len("<assistant>\n<think>\n")


def test_a_template_that_refuses_a_later_prompt_still_serves_this_one():
    source = "{% if messages[1] %}{{ raise_exception('one turn') }}{% endif %}Q: {{ messages[0].content }}"
    _, points = prepare([QUESTION], source)
    assert points == [2]


def test_a_truncated_prompt_has_no_branch_points():
    assert prepare([SYSTEM, QUESTION], truncate_prompt_tokens=20)[1] is None
