"""What the docs of a release showed keeps working. `released.txt` is never edited by hand."""

from pathlib import Path

from tests.promises import surface

RELEASED = Path(__file__).with_name("released.txt").read_text("utf-8").splitlines()


def test_every_released_name_signature_flag_and_setting_is_still_there():
    now = set(surface.facts(everything=True))
    assert [fact for fact in RELEASED if fact not in now] == []

    # A new argument of a released function must be optional.
    names = {fact.split()[1] for fact in RELEASED if fact.startswith("name ")}
    required = {x for x in now if x.endswith(" required") and x.split()[1] in names}
    assert required <= set(RELEASED)
