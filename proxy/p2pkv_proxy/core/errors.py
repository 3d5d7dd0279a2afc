"""An error that a client gets to see."""


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code


def shutting_down() -> ApiError:
    return ApiError(503, "this proxy is shutting down", code="shutting_down")
