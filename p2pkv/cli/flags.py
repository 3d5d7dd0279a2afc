"""Turns the fields of config dataclasses into flags and `P2PKV_*` variables, and configs into variables.

Each field is declared as `name: Annotated[type, "help text"] = default`.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from typing import Annotated, Any, TypeVar, get_args

import typer
from typer.core import TyperCommand

T = TypeVar("T")
Command = Callable[..., None]

# `serve` passes all values of a repeatable flag to its children in one variable, joined by this control
# character. No API key or model name contains it, so a variable that a user sets is always a single value.
_SEPARATOR = "\x1f"

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


def option(name: str, help_text: str, from_environment: bool = True, **settings: Any) -> Any:
    """The typer option for the parameter `name`. A port gets a range check."""
    if name == "port" or name.endswith("_port"):
        settings |= {"min": 0, "max": 65535}
    envvar = _variable_name(name) if from_environment else None
    return typer.Option(envvar=envvar, help=help_text, show_envvar=False, **settings)


def with_flags(*configs: type[Any], from_environment: bool = True) -> Callable[[Command], Command]:
    """Give a command a flag for each field of these configs. It receives their values as `**flags`.

    If a name appears twice, the command's own parameter wins, and then the first config that has it.
    """

    def decorate(command: Command) -> Command:
        parameters = {
            name: parameter
            for name, parameter in inspect.signature(command).parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        for config in configs:
            help_panel = config.__name__.removesuffix("Config")
            for field in fields(config):
                if field.name not in parameters:
                    parameters[field.name] = _as_parameter(field, help_panel, from_environment)
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return command

    return decorate


def build_config(config: type[T], flags: Mapping[str, Any]) -> T:
    return config(**{field.name: flags[field.name] for field in fields(config)})  # type: ignore[arg-type]


def as_environment(*configs: Any) -> dict[str, str]:
    """The variables that pass these configs to a child. Arguments would show the API key in `ps`."""
    environment = {}
    for config in configs:
        for field in fields(config):
            value = getattr(config, field.name)
            if isinstance(value, list):
                environment[_variable_name(field.name)] = _SEPARATOR.join(value)
            elif value is not None:
                environment[_variable_name(field.name)] = str(value)
    return environment


class MultiValueCommand(TyperCommand):
    """Reads `--header A=1 B=2` as `--header A=1 --header B=2`, as vLLM's commands do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        expanded: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("--"):
                flag = word.partition("=")[0]
            elif flag in repeatable and expanded[-1] != flag:
                expanded.append(flag)
            expanded.append(word)
        return super().parse_args(ctx, expanded)


def _variable_name(name: str) -> str:
    return f"P2PKV_{name.upper()}"


def _parse_size(value: str | int) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. Only the decimal suffixes may follow a fraction."""
    text = str(value).strip()
    match = _SIZE.fullmatch(text)
    try:
        if match is None:
            return int(text)
        number, suffix = match.groups()
        power = "kmgt".index(suffix.lower()) + 1
        if suffix.islower():
            return int(float(number) * 1000**power)
        return int(number) << (10 * power)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"{text!r} is no whole number, nor a size such as 25.6k (25,600) or 32K (32,768)"
        ) from None


def _parse_context_length(value: str) -> int | None:
    """vLLM's `auto` asks for the longest context that fits, which is what a worker serves by default."""
    return None if value.strip().lower() in ("auto", "-1") else _parse_size(value)


_SIZE_PARSERS = {
    "max_model_len": _parse_context_length,
    "max_num_batched_tokens": _parse_size,
    "local_prefill_tokens": _parse_size,
}


def _as_parameter(field: Field[Any], help_panel: str, from_environment: bool) -> inspect.Parameter:
    value_type, help_text = get_args(field.type)
    is_repeatable = value_type == list[str] | None
    flag = option(
        field.name,
        help_text,
        from_environment,
        rich_help_panel=help_panel,
        callback=_keep_spaces if is_repeatable else None,
        parser=_SIZE_PARSERS.get(field.name),
        metavar="TOKENS" if field.name in _SIZE_PARSERS else None,
    )
    annotation = Annotated[value_type, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )


def _keep_spaces(
    ctx: typer.Context, param: typer.CallbackParam, values: list[str] | None
) -> list[str] | None:
    """Read a repeatable flag's variable again, because typer has split it at its spaces."""
    source = ctx.get_parameter_source(str(param.name))
    if source and source.name == "ENVIRONMENT":
        return os.environ[str(param.envvar)].split(_SEPARATOR)
    return values
