"""An error that a client gets to see."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


def context_exceeded(context: int, why: str) -> ApiError:
    """Gateways recognize an overflow by the first words, which are OpenAI's."""
    message = f"This model's maximum context length is {context} tokens. However, {why}."
    return ApiError(400, message, code="context_length_exceeded")


def shutting_down() -> ApiError:
    return ApiError(503, "this proxy is shutting down", code="shutting_down")
