"""Joins an API's items or blocks into the messages that a chat template expects, one for each turn."""

from dataclasses import dataclass, field

from p2pkv_proxy.generation.request import Json


@dataclass
class Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None  # of the call whose result this is

    def as_message(self) -> Json:
        message: Json = {"role": self.role, "content": "\n".join(filter(None, self.texts))}
        if reasoning := "\n".join(filter(None, self.reasonings)):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}
        if self.calls:
            message["tool_calls"] = self.calls
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        return message


def current_turn(turns: list[Turn], role: str) -> Turn:
    """The last turn if it has this role, or else a new one."""
    if not turns or turns[-1].role != role:
        turns.append(Turn(role))
    return turns[-1]
