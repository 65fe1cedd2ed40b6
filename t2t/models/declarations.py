"""What the declarations of the built-in hparams say of saved runs, mistakes and help."""

from collections.abc import Iterator, Mapping
from typing import Any

from t2t import registry
from t2t.errors import UserError
from t2t.hparams import OURS, Group, HParam, HParams
from t2t.search.options import DecodeOptions


def groups() -> list[type[Group]]:
    registry.MODELS.entries()  # This imports every module that declares one.
    found = (each for each in Group.__subclasses__() if each is not DecodeOptions)
    return sorted(found, key=lambda group: group.__module__)


def built_in() -> dict[str, HParam]:
    return {name: each for group in groups() for name, each in group.declared.items()}


def older_values() -> dict[str, Any]:
    """The hparams that a saved run may lack, each with the value that it was trained under."""
    return {name: each.before for name, each in built_in().items() if each.before is not None}


def saved_values(values: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's hparams in today's terms. `record` is its `run.json`, or a checkpoint's state."""
    later = (x for x in built_in().values() if x.since > record.get("release", 1))
    return {**older_values(), **values} | {
        OURS + x.name: x.before for x in later if x.name in values
    }


def own_effects(hparams: HParams) -> dict[str, str]:
    """The effects that a user declared. A run records them, since it opens without their set."""
    declarations = hparams.declarations_by_name().items()
    return {name: each.effect for name, each in declarations if each.effect and not each.group}


def effect_of(name: str, own: Mapping[str, str]) -> str:
    ours = built_in().get(name.removeprefix(OURS))
    return own.get(name) or (
        ours.effect if ours else "training" if "dropout" in name else "weights"
    )


def why_unread(name: str, hparams: HParams) -> str:
    """Says which hparam to set, so that `name` acts or in its place."""
    values, switch = hparams.values(), hparams.declarations_by_name()[name].needs
    if OURS + name in values:
        return f"Your set declares it anew. The built-in one is {OURS}{name}."
    if name == "learning_rate":
        return f"Set learning_rate_constant, which scales {values['learning_rate_schedule']}."
    if name == "learning_rate_constant" and values["learning_rate_schedule"] == "legacy":
        return "Set learning_rate, which scales the legacy schedule."
    if name == "num_hidden_layers" and values.get("num_encoder_layers"):
        return "Set num_encoder_layers and num_decoder_layers, which override it."
    if switch != name and switch in values:
        return f"Set {switch} too, which is {values[switch]!r}, or leave it out."
    return "This model does not use it on this data. Leave it out."


def check_family(model: str, hparams_set: str, hparams: HParams) -> None:
    """Refuses a set of one family under a model of another, which would train and be neither."""
    for group in groups():
        names = [k for k, x in hparams.declarations_by_name().items() if x.group is group]
        if group.models and names and not any(map(hparams.was_read, names)):
            raise UserError(
                f"{hparams_set} has the hparam {names[0]}, which the model {model} does not read. "
                f"Pass --model={group.models}, or another --hparams_set."
            )


def help_lines() -> Iterator[str]:
    """Every hparam and decode hparam, for `--registry_help`."""
    listed: list[type[Group]] = [*groups(), DecodeOptions]
    for group in listed:
        yield f"\n{(group.__doc__ or '').splitlines()[0].removesuffix('.')}:"
        for name, text in group.help().items():
            each = group.declared[name]
            choices = f" One of: {', '.join(each.choices)}." if each.choices else ""
            yield f"  {f'{name}={each.default}':<36} {text}{choices}"
