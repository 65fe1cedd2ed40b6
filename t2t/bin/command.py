"""What the commands share: flags, help, logging, and errors without tracebacks."""

import contextlib
import dataclasses
import functools
import io
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from t2t import __version__, logs, runtime
from t2t.compat import flags as old_flags
from t2t.errors import UserError, choose, unknown_name
from t2t.experiment import usr_dir
from t2t.experiment.settings import Experiment

_DEFINERS: dict[type, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: functools.partial(flags.DEFINE_integer, lower_bound=0, upper_bound=2**31 - 1),
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list: flags.DEFINE_multi_string,
}
_SETTINGS = {field.name: field for field in dataclasses.fields(Experiment) if field.metadata}


class Command:
    """A set of flags, in the syntax of absl. Once they are parsed, each is an attribute."""

    def __init__(self, name: str, description: str | None, verbs: Sequence[str] = ()) -> None:
        self._verbs, self.verb = verbs, ""
        self._name, self._description = name, description or ""
        self.flags = flags.FlagValues()
        self._required: list[str] = []
        self._settings: list[str] = []
        self._old = old_flags.BY_COMMAND.get(name, {})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.flags, name)

    def is_given(self, name: str) -> bool:
        return bool(self.flags[name].present)

    def add(self, name: str, default: Any, help: str, required: bool = False) -> None:
        """The type of the default is the flag's. A list makes a flag that can repeat."""
        self._define(name, type(default), default, help)
        if required:
            self._required.append(name)

    def _define(self, name: str, kind: type, default: Any, help: str) -> None:
        _DEFINERS[kind](name, default, help, flag_values=self.flags)
        self.flags[name].help = help  # For a flag that repeats, absl adds a line of its own.

    def add_settings(self, names: Iterable[str] = _SETTINGS, with_gin: bool = True) -> None:
        """Adds flags for these parameters of Experiment, and the flags that gin needs."""
        for name in names:
            kind, help = (_SETTINGS[name].metadata[key] for key in ("kind", "help"))
            default = _SETTINGS[name].default
            kind, default = (list, []) if name == "decode_hparams" else (kind, default)
            self._define(name, kind, default, help)
            self._settings.append(name)
        if not with_gin:
            return
        self.add("gin_file", [], "A gin file, or the name of a shipped recipe. Repeats.")
        self.add("gin_param", [], "A gin binding, such as \"Name.option = 'value'\". Repeats.")
        self.add("registry_help", False, "List the problems, models, hparam sets and hparams.")

    def add_run_flags(self, takes_several: bool = False, required: bool = True) -> None:
        """Adds the flags that open a trained run."""
        several = " Repeat it, or use commas, for an ensemble." * takes_several
        self.add(
            "output_dir", [] if takes_several else "", f"The run directory.{several}", required
        )
        self.add(
            "checkpoint_path",
            "",
            "A file, a step, best or newest. Default: newest, or best after early stopping.",
        )
        self.add("t2t_usr_dir", "", "The directory that registers the run's model, if any.")
        self.add("decode_hparams", [], "Such as beam_size=4,alpha=0.6. Repeats.")

    def add_reference_flags(self) -> None:
        """Adds the flags that measure files."""
        self.add("reference", [], "A file of references, one a line. Repeats.")
        self.add("eval_metrics", "", "Metrics to add, such as chrf,ter. For files: bleu,chrf.")
        self.add("tokenize", "auto", "For BLEU of files: auto, 13a, intl, zh, char or none.")
        self.add("encoding", "utf-8", "Of files with no byte-order mark.")

    def add_worker_gpu(self) -> None:
        help = "0 keeps to the CPU, and 1 insists on a GPU. Default: one, if there is one."
        self._define("worker_gpu", int, None, help)

    def given_settings(self) -> dict[str, Any]:
        given: dict[str, Any] = {x: self.flags[x].value for x in self._settings if self.is_given(x)}
        if "decode_hparams" in given:
            given["decode_hparams"] = ",".join(filter(None, given["decode_hparams"]))
        return given

    def run(self, action: Callable[[], None], argv: Sequence[str] | None) -> int:
        """Parses the flags, calls `action`, and returns the exit status."""
        self._add_verbosity()
        arguments = list(sys.argv[1:] if argv is None else argv)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
        try:
            if {"-h", "--help"} & set(arguments):
                print(self._help())
            elif "--version" in arguments:
                print(f"t2t {__version__}")
            else:
                self._parse(arguments)
                runtime.tune_for_command()
                with self.logging():
                    action()
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has gone, as `head` does. Python would complain again when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except MemoryError as error:
            print(f"{self._name}: Out of memory. {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        except (UserError, OSError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            if isinstance(error, OSError) and any(usr_dir.is_user_file(x.filename) for x in frames):
                raise
            print(f"{self._name}: {_message(error, frames)}", file=sys.stderr)
            return 1
        return 0

    def parse(self, arguments: Sequence[str]) -> None:
        """For a caller in Python, who gets any error."""
        self._add_verbosity()
        self._parse(list(arguments))

    def _add_verbosity(self) -> None:
        self.add("verbosity", "info", f"What standard error shows: {', '.join(logs.LEVELS)}.")

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        with logs.to_console(choose("verbosity", self.flags.verbosity.lower(), logs.LEVELS)):
            self._check_old_flags()
            yield

    def _check_old_flags(self) -> None:
        for name, setting in self._old.items():
            if self.flags[name].present:
                setting.check(f"The flag --{name}", self.flags[name].value)
        if self._old and "decode_hparams" in self.flags:
            given = self.flags["decode_hparams"]
            given.value = [old_flags.without_old_decode_hparams(text) for text in given.value or ()]

    def _parse(self, arguments: list[str]) -> None:
        known = [f"--{name}" for name in self.flags]
        for name in self._old:
            self.add(name, False if name in old_flags.SWITCHES else "", "Of Tensor2Tensor.")
        try:
            _, *stray = self.flags([self._name, *arguments])
        except flags.UnrecognizedFlagError as error:
            raise unknown_name("flag", f"--{error.flagname}", known, "See --help.") from None
        except flags.Error as error:
            raise UserError(str(error)) from None
        if self._verbs:
            if not stray or stray[0] not in self._verbs:
                raise UserError(f"Say what to do: {' or '.join(self._verbs)}.")
            self.verb = stray.pop(0)
        if stray:
            raise UserError(f"Unexpected argument {stray[0]!r}. Write flags as --name=value.")
        for name in self._required:
            if not self.flags[name].value:
                raise UserError(f"Pass --{name}. {self.flags[name].help}")

    def _help(self) -> str:
        lines = [f"{self._name}: {self._description}", ""]
        for name in self.flags:
            flag = self.flags[name]
            lines.append(f"  --{name}" + (f"={flag.default}" if flag.default else ""))
            lines += textwrap.wrap(
                flag.help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
        return "\n".join(lines)


def entry_point(
    name: str, description: str | None, add_flags: Callable[[Command], None], **options: Any
) -> Callable[[Callable[[Command], None]], Callable[..., int]]:
    """Turns a function of parsed flags into a `main(argv)` that returns the exit status.

    Under `python -m` it runs at once, so it comes last in its file.
    """

    def main(action: Callable[[Command], None], argv: Sequence[str] | None = None) -> int:
        add_flags(command := Command(name, description, **options))
        return command.run(lambda: action(command), argv)

    return lambda f: sys.exit(main(f)) if f.__module__ == "__main__" else functools.partial(main, f)


def split_at_dashes(argv: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """A command's own flags, and those after `--`."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:cut], arguments[cut + 1 :]


def _message(error: Exception, frames: traceback.StackSummary) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # A mistake that we caught, but that lies in the user's code, still needs its place.
    own = [frame for frame in frames if usr_dir.is_user_file(frame.filename)]
    return f"{error} (at {own[-1].filename}:{own[-1].lineno})" if own else str(error)
