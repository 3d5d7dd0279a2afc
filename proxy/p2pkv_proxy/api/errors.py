"""An error's body, as OpenAI writes it and as Anthropic does."""

from starlette.responses import JSONResponse

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import Json

MESSAGES_PATH = "/v1/messages"
# At this code, Anthropic's clients try again without a thread, and with the whole history.
NO_THREADS = "thread_unsupported_request"

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def openai_error(error: ApiError) -> Json:
    usual_type = "server_error" if error.status >= 500 else "invalid_request_error"
    error_type = _OPENAI_TYPES.get(error.status, usual_type)
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Json:
    usual_type = "api_error" if error.status >= 500 else "invalid_request_error"
    message = error.message
    if error.code == "context_length_exceeded":  # agents compact their history when they read these words
        message = f"prompt is too long: {message}"
    fields: Json = {"type": _ANTHROPIC_TYPES.get(error.status, usual_type), "message": message}
    if error.code == NO_THREADS:
        fields["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": fields}


def error_response(error: ApiError, path: str = "") -> JSONResponse:
    """`path` is the request's, and decides the form."""
    body = anthropic_error(error) if path.startswith(MESSAGES_PATH) else openai_error(error)
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(body, error.status, headers)
