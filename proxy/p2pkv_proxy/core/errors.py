"""The errors that clients see."""


class ApiError(Exception):
    """An HTTP status, and the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code


def context_exceeded(context_len: int, reason: str, max_prompt_len: int | None = None) -> ApiError:
    """The message begins as OpenAI's does, because gateways recognize an overflow by those words."""
    limit = f"{context_len} tokens"
    if max_prompt_len is not None and max_prompt_len < context_len:
        limit += f", with at most {max_prompt_len} in the prompt"
    message = f"This model's maximum context length is {limit}. However, {reason}."
    return ApiError(400, message, code="context_length_exceeded")


def shutting_down() -> ApiError:
    return ApiError(503, "this proxy is shutting down", code="shutting_down")
