import copy

import pytest

from t2t import UserError
from t2t.hparams import HParams


def sample():
    hparams = HParams(size=4, name="a", flag=False, layers=[1], words=[])
    hparams.add_hparam("rate", 0.5, minimum=0, below=1)
    return hparams


def test_parse_keeps_each_declared_type():
    values = (
        sample().parse("size=1e3, rate=0,name='x,y' ,flag=True,layers=[2, 3],words=a/b,").values()
    )
    assert values == {
        "size": 1000,
        "rate": 0,
        "name": "x,y",
        "flag": True,
        "layers": [2, 3],
        "words": ["a/b"],
    }
    assert (type(values["size"]), type(values["rate"])) == (int, float)
    assert sample().parse("name=12").name == "12"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sise=3", "Unknown hparam 'sise'. Did you mean size"),
        ("size=2.5", "size must be a whole number"),
        ("size=true", "size must be a whole number"),
        ("size=", "size must be a whole number"),
        ("rate=nan", "rate must be a number"),
        ("rate=-1", "rate must be at least 0"),
        ("rate=1", "rate must be below 1"),
        ("flag=maybe", "flag must be true or false"),
        ("layers=[1,x]", "layers must be a whole number"),
        ("rate=0,5", "Cannot read '5'"),
        ("size", "name=value"),
        ("size=__import__('os')", "size must be a whole number"),
    ],
)
def test_bad_overrides_name_their_cause(text, message):
    with pytest.raises(UserError, match=message):
        sample().parse(text)


def test_only_add_hparam_declares():
    hparams = sample()
    with pytest.raises(UserError, match="Did you mean rate"):
        hparams.rat = 0.1
    with pytest.raises(UserError, match="exists already"):
        hparams.add_hparam("rate", 0.1)
    with pytest.raises(UserError, match="must be a bool, int"):
        hparams.add_hparam("function", len)
    assert not hasattr(hparams, "missing")
    assert copy.deepcopy(hparams).values() == hparams.values()


def test_unused_lists_what_was_changed_and_never_read():
    hparams = sample().parse("size=5,rate=0.5,name=b")
    hparams.flag = True
    assert hparams.name == "b"
    assert hparams.unused() == ["flag", "size"]
