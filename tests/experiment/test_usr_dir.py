import sys

import pytest

from t2t import UserError, registry
from tests import helpers

SET = """
from t2t import registry
from t2t.models.transformer import transformer_tiny

@registry.register_hparams("{name}")
def anything():
    hparams = transformer_tiny()
    hparams.hidden_size = SIZE
    return hparams
"""


def write(folder, name, header, init=None):
    folder.mkdir()
    (folder / "sizes.py").write_text("SIZE = 24\n")
    (folder / "script.py").write_text("raise SystemExit('A stray script must not run.')\n")
    (folder / "sets.py").write_text(header + SET.format(name=name))
    if init is not None:
        (folder / "__init__.py").write_text(init)
    return f"--t2t_usr_dir={folder}"


@pytest.mark.parametrize("name", ["t2t", "tests", "models", "json", "my-project"])
@pytest.mark.parametrize("init", [None, "", "from . import sets"], ids=["bare", "empty", "package"])
def test_any_directory_name_loads_and_displaces_nothing(cli, tmp_path, name, init):
    before, registered = sys.modules.get(name), tmp_path.name
    flag = write(tmp_path / name, registered, "from .sizes import SIZE", init)
    for _ in range(2):
        assert registered in cli("datagen", flag, "--registry_help").out
    assert registry.hparams(registered).hidden_size == 24
    assert before in (None, sys.modules.get(name))


def test_a_directory_can_import_itself_by_name(cli, tmp_path):
    init = "from . import sets\nimport own_name.sets"
    cli(
        "trainer",
        write(tmp_path / "own_name", "by_name", "from own_name.sizes import SIZE", init),
        "--registry_help",
    )
    assert registry.hparams("by_name").hidden_size == 24


def test_a_users_name_wins_over_a_built_in_one_and_not_over_their_own(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(registry.HPARAMS, "_entries", registry.HPARAMS.entries())
    built_in = registry.HPARAMS["transformer_big"]
    said = cli("trainer", write(tmp_path / "clash", "transformer_big", ""), "--registry_help").err
    assert "transformer_big is yours" in said
    registry.register_hparams(built_in)  # As when a user's module is imported before ours.
    assert not registry.is_built_in(registry.HPARAMS["transformer_big"])
    with pytest.raises(UserError, match=r"twice: .*clash/sets.py.*test_usr_dir.py"):
        registry.register_hparams("transformer_big")(lambda: built_in())


@pytest.mark.parametrize(
    ("fault", "kind"), [("1 / 0", ZeroDivisionError), ("open('/no/file')", OSError)]
)
def test_a_fault_in_the_users_code_keeps_its_traceback(cli, tmp_path, fault, kind):
    with pytest.raises(kind):
        cli("trainer", helpers.user_dir(tmp_path, fault))


def test_mistakes_in_a_users_hparam_set_are_placed(cli, toy, tmp_path):
    usr = helpers.user_dir(
        tmp_path,
        """
        @registry.register_hparams
        def mistyped():
            transformer_tiny().hiden_size = 3

        @registry.register_hparams
        def returns_nothing():
            transformer_tiny()

        @registry.register_hparams
        def sets_an_unread_rate():
            hparams = transformer_tiny()
            hparams.learning_rate = 0.05
            return hparams
        """,
    )
    flags = *toy.flags, usr, "--dry_run"
    assert "usr/__init__.py:" in cli.fails("trainer", *flags, "--hparams_set=mistyped")
    assert "return hparams" in cli.fails("trainer", *flags, "--hparams_set=returns_nothing")
    assert (
        "learning_rate is set but"
        in cli("trainer", *flags, "--hparams_set=sets_an_unread_rate").err
    )
