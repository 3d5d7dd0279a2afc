"""Turns the fields of config dataclasses into flags and `P2PKV_*` variables, and values back into flags."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Annotated, Any, TypeVar, get_args

import typer
from typer.core import TyperCommand

T = TypeVar("T")
Command = Callable[..., None]

# `serve` gives its children a repeated flag's values in one variable, with this control character between
# them. No key or name that a user writes holds one, so a user's variable is always one value.
_SEPARATOR = "\x1f"


def variable(name: str) -> str:
    return f"P2PKV_{name.upper()}"


def option(name: str, text: str, from_environment: bool = True, **settings: Any) -> Any:
    is_port = name.split("_")[-1] == "port"
    limits: dict[str, Any] = {"min": 0, "max": 65535} if is_port else {}
    envvar = variable(name) if from_environment else None
    return typer.Option(envvar=envvar, help=text, show_envvar=False, **limits, **settings)


def _keep_spaces(
    ctx: typer.Context, param: typer.CallbackParam, values: list[str] | None
) -> list[str] | None:
    """Read a repeatable flag's variable again, because typer has split it at its spaces."""
    source = ctx.get_parameter_source(str(param.name))
    if source and source.name == "ENVIRONMENT":
        return os.environ[str(param.envvar)].split(_SEPARATOR)
    return values


def with_flags(*configs: type[Any], from_environment: bool = True) -> Callable[[Command], Command]:
    """Fill a command's `**flags` with the fields of these configs. Of two with one name, the first counts."""

    def decorate(command: Command) -> Command:
        declared = inspect.signature(command).parameters
        parameters = {name: each for name, each in declared.items() if each.kind is not each.VAR_KEYWORD}
        for config in configs:
            panel = config.__name__.removesuffix("Config")
            for field in fields(config):
                kind, text = get_args(field.type)
                callback = _keep_spaces if kind == list[str] | None else None
                flag = option(field.name, text, from_environment, rich_help_panel=panel, callback=callback)
                annotation = Annotated[kind, flag]  # type: ignore[valid-type]
                parameter = inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
                )
                parameters.setdefault(field.name, parameter)
        command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return command

    return decorate


class Greedy(TyperCommand):
    """A repeatable flag also takes all the words that follow it, as argparse lets vLLM's do."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        repeatable = {name for each in self.params if each.multiple for name in each.opts}
        spelled, flag = list[str](), ""
        for word in args:
            if word.startswith("--"):
                flag = word.partition("=")[0]
            elif flag in repeatable and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def build(config: type[T], flags: Mapping[str, Any]) -> T:
    return config(**{field.name: flags[field.name] for field in fields(config)})  # type: ignore[arg-type]


def as_environment(*configs: Any) -> dict[str, str]:
    """Configs as the variables that give them to a child. Unlike arguments, `ps` does not show them."""
    values = {field.name: getattr(config, field.name) for config in configs for field in fields(config)}
    return {
        variable(name): _SEPARATOR.join(value) if isinstance(value, list) else str(value)
        for name, value in values.items()
        if value is not None
    }
