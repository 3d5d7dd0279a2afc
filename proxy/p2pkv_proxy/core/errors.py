"""An error that a client gets to see."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


def context_exceeded(context: int, why: str, longest_prompt: int | None = None) -> ApiError:
    """Gateways recognize an overflow by the first words, which are OpenAI's."""
    limit = f"{context} tokens"
    if longest_prompt is not None and longest_prompt < context:
        limit += f", with at most {longest_prompt} in the prompt"
    message = f"This model's maximum context length is {limit}. However, {why}."
    return ApiError(400, message, code="context_length_exceeded")


def shutting_down() -> ApiError:
    return ApiError(503, "this proxy is shutting down", code="shutting_down")
