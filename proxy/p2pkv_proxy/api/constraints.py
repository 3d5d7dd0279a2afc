"""Makes a structured output constraint of a body's fields."""

from pydantic_core import to_json

from p2pkv_proxy.core.errors import ApiError
from p2pkv_proxy.generation.request import MAX_GRAMMAR_CHARACTERS, Constraint, ConstraintKind

Candidate = tuple[str, ConstraintKind, object]  # a field, what it holds, and its value or None


def one_constraint(candidates: list[Candidate]) -> Constraint | None:
    """Raises a 400 if more than one of the fields is set."""
    constraints = [_constraint(field, kind, value) for field, kind, value in candidates if value is not None]
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise ApiError(400, f"{first.field} and {second.field} cannot be combined", second.top_level_field)
    return constraints[0] if constraints else None


def _constraint(field: str, kind: ConstraintKind, value: object) -> Constraint:
    text = value if isinstance(value, str) else to_json(value).decode()
    constraint = Constraint(field, kind, text)
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"{field} has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise ApiError(400, message, constraint.top_level_field)
    return constraint
