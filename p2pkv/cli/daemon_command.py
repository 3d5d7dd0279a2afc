"""The command line of a daemon, which may be written as for `vllm serve`.

The words and the `--config` file are read into settings. Those that only vLLM has are checked and taken out,
and the rest go to typer in its own spelling.
"""

import json
import logging
import os
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Annotated, Any

from typer.core import TyperCommand

from p2pkv.cli import process
from p2pkv.cli.config_file import Entry, read_config_file
from p2pkv.cli.flags import build_config
from p2pkv.cli.logs import LogConfig
from p2pkv.cli.vllm_flags import ALIASES, OFF, ON, VLLM_FLAGS
from p2pkv.protocol.errors import SetupError

log = logging.getLogger(__name__)

_JSON_FLAGS = {"--allowed-origins", "--hf-overrides", "--override-generation-config", "--rope-scaling"}
_BOOLEANS = {"true": ON, "yes": ON, "on": ON, "false": OFF, "no": OFF, "off": OFF}
_NOTES_KEY = "p2pkv.notes"

Settings = dict[str, list[str]]  # each flag's values, in order. A switch's value is ON or OFF.


@dataclass(frozen=True, kw_only=True)
class FileConfig:
    config: Annotated[str | None, "A YAML file of flags and their values. The command line wins."] = None


class DaemonCommand(TyperCommand):
    """Reads a daemon's command line, and sets up its process and its log before the command runs."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        reader = _Reader(ctx.command_path, self.get_params(ctx))
        try:
            args = reader.rewrite(args)
        except SetupError as error:
            ctx.fail(str(error))
        ctx.meta[_NOTES_KEY] = reader.notes
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        process.set_up_daemon(str(self.name), build_config(LogConfig, ctx.params))
        for note in ctx.meta[_NOTES_KEY]:
            log.info("%s", note)
        return super().invoke(ctx)


@dataclass
class _CommandLine:
    settings: Settings = field(default_factory=dict)
    # Each word that is neither a flag nor its first value, with the flag that it follows, if any.
    loose_words: list[tuple[str, str | None]] = field(default_factory=list)


class _Reader:
    """Knows one command's flags, and collects the lines to log about those of vLLM that it accepts."""

    def __init__(self, command: str, parameters: list[Any]) -> None:
        options = {each.opts[0]: each for each in parameters if each.param_type_name == "option"}
        self._command = command
        self._own_flags = set(options)
        self._known_flags = {*options, *VLLM_FLAGS, "--model", "--rope-scaling", "--enable-reasoning"}
        self._repeatable = {flag for flag, option in options.items() if option.multiple}
        self._switches = {flag for flag, option in options.items() if option.is_flag}
        self._switches |= {flag for flag, known in VLLM_FLAGS.items() if known.is_switch}
        self._switches.add("--enable-reasoning")
        self.notes: list[str] = []

    def rewrite(self, words: list[str]) -> list[str]:
        line = self._read_words(words)
        if "--help" in line.settings:
            return ["--help"]
        config_names = line.settings.get("--config", [])
        if len(config_names) > 1:
            raise SetupError("--config can be given only once")
        from_file = self._read_file(config_names[0]) if config_names else {}
        arguments = self._assign_loose_words(line, has_model="--model" in line.settings | from_file)
        if arguments and "--model" in line.settings:
            raise SetupError(f"the model is given twice: as {arguments[0]} and with --model")
        settings = from_file | line.settings
        models = settings.pop("--model", [])
        self._translate(settings)
        self._take_vllm_flags(settings)
        return [*self._as_words(settings), "--", *(arguments or models[-1:])]

    # The command line.

    def _read_words(self, words: list[str]) -> _CommandLine:
        line = _CommandLine()
        remaining = iter(words)
        flag = None
        for word in remaining:
            if word == "--":
                line.loose_words += [(rest, None) for rest in remaining]
            elif word == "-" or not word.startswith("-"):
                line.loose_words.append((word, flag))
            else:
                name, equals, attached = word.partition("=")
                flag, value = self._look_up(name)
                if value is None:
                    value = attached if equals else next(remaining, None)
                elif equals:
                    raise SetupError(f"{name} takes no value")
                if value is None:
                    raise SetupError(f"{name} needs a value")
                line.settings.setdefault(flag, []).append(value)
        return line

    def _look_up(self, name: str) -> tuple[str, str | None]:
        """The flag that `name` spells, and its value if it is a switch."""
        name, dot, _ = name.replace("_", "-").partition(".")
        flag = "--optimization-level" if name.startswith("-O") else ALIASES.get(name, name)
        positive = flag.replace("--no-", "--", 1)
        if positive in self._switches and not dot:
            return positive, ON if flag == positive else OFF
        if flag in VLLM_FLAGS and (dot or not VLLM_FLAGS[flag].honoured):
            raise SetupError(VLLM_FLAGS[flag].refusal(flag))
        if flag not in self._known_flags:
            raise SetupError(self._describe_unknown(flag))
        if dot:
            raise SetupError(f"p2pkv lacks vLLM's dotted keys; give {flag} its whole value")
        return flag, None

    def _describe_unknown(self, flag: str) -> str:
        """Only a near miss gets a suggestion. A flag that merely looks similar would mislead."""
        message = f"`{self._command}` has no flag {flag}"
        near_misses = get_close_matches(flag, self._own_flags, n=1, cutoff=0.85)
        return f"{message}; did you mean {near_misses[0]}?" if near_misses else message

    def _assign_loose_words(self, line: _CommandLine, has_model: bool) -> list[str]:
        """Return the arguments. Once the model is known, a repeatable flag takes the words that follow it."""
        arguments: list[str] = []
        for word, flag in line.loose_words:
            if flag and flag in self._repeatable and (has_model or arguments):
                line.settings[flag].append(word)
            else:
                arguments.append(word)
        return arguments

    # The file.

    def _read_file(self, name: str) -> Settings:
        settings: Settings = {}
        for entry in read_config_file(name):
            try:
                flag, values = self._read_entry(entry)
                if flag in settings:
                    raise SetupError(f"{flag} is set twice")
            except SetupError as error:
                raise SetupError(f"{entry.place}: {error}") from error
            settings[flag] = values
        return settings

    def _read_entry(self, entry: Entry) -> tuple[str, list[str]]:
        if entry.key in ("config", "help"):
            raise SetupError(f"--{entry.key} belongs on the command line")
        flag, switch_value = self._look_up(f"--{entry.key}")
        if entry.as_json is not None and flag in _JSON_FLAGS:
            return flag, [entry.as_json]
        if entry.words is not None and flag in self._repeatable:
            return flag, entry.words
        if entry.words is None or len(entry.words) != 1:
            expected = "a value or a list of values" if flag in self._repeatable else "a single value"
            raise SetupError(f"{entry.key} takes {expected}")
        if switch_value is None:
            return flag, entry.words
        truth = _BOOLEANS.get(entry.words[0].lower())
        if truth is None:
            raise SetupError(f"{entry.key} must be true or false, not {entry.words[0]!r}")
        return flag, [ON if truth == switch_value else OFF]  # `no-x: false` switches x on

    # From vLLM's flags to ours.

    def _translate(self, settings: Settings) -> None:
        """Replace two flags that vLLM has dropped, but that many model cards still show."""
        if settings.pop("--enable-reasoning", [OFF])[-1] == ON:
            if "--reasoning-parser" not in self._own_flags:
                raise SetupError(self._describe_unknown("--enable-reasoning"))
            if not os.environ.get("P2PKV_REASONING_PARSER"):
                settings.setdefault("--reasoning-parser", ["auto"])
        if scalings := settings.pop("--rope-scaling", None):
            if "--hf-overrides" in settings or os.environ.get("P2PKV_HF_OVERRIDES"):
                raise SetupError("with --hf-overrides, give --rope-scaling as its key rope_scaling")
            try:
                settings["--hf-overrides"] = [json.dumps({"rope_scaling": json.loads(scalings[-1])})]
            except (ValueError, RecursionError) as error:
                raise SetupError(f"--rope-scaling must be a JSON object: {error}") from error

    def _take_vllm_flags(self, settings: Settings) -> None:
        for flag in [flag for flag in settings if flag in VLLM_FLAGS]:
            known = VLLM_FLAGS[flag]
            value = settings.pop(flag)[-1]
            spelling = self._spell(flag, value)
            if value not in known.honoured:
                raise SetupError(known.refusal(spelling))
            self.notes.append(f"{spelling} changes nothing: {known.reason}")

    def _as_words(self, settings: Settings) -> list[str]:
        return [self._spell(flag, value) for flag, values in settings.items() for value in values]

    def _spell(self, flag: str, value: str) -> str:
        if flag not in self._switches:
            return f"{flag}={value}"
        return flag if value == ON else flag.replace("--", "--no-", 1)
