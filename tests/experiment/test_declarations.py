"""What follows from an hparam's one declaration, for ours and for a user's of the same name."""

import json
import shutil
import zipfile

import pytest

import t2t
from t2t import registry
from t2t.hparams import EFFECTS
from t2t.models import declarations
from t2t.models.transformer import transformer_tiny
from tests import helpers

RELEASED = helpers.ROOT / "tests/experiment/released/labels"


def test_every_hparam_of_every_set_is_declared_once_with_its_help(cli):
    groups, shown = declarations.groups(), cli("trainer", "--registry_help").out
    assert sum(len(group.declared) for group in groups) == len(declarations.built_in())
    for group in groups:
        for name, each in group.declared.items():
            assert each.effect in EFFECTS and group.help()[name] in shown
            assert each.since == 1 or each.before is not None, name
    for name, entry in registry.HPARAMS.entries().items():
        if registry.is_built_in(entry):
            assert all(each.group for each in entry().declarations_by_name().values()), name


def test_declaring_a_name_that_every_release_had_sets_it():
    hparams = transformer_tiny()
    hparams.add_hparam("num_heads", 2)
    assert helpers.make_model(values=hparams.values()).encoder.options.heads.size == 2


def test_a_users_hparam_survives_ours_of_the_same_name(cli, toy, tmp_path):
    usr = helpers.user_dir(
        tmp_path,
        """
        @registry.register_hparams
        def own_share():
            hparams = transformer_tiny()
            hparams.add_hparam("max_dropped_share", "all of them")
            hparams.add_hparam("warmth", 1.0, effect="training")
            hparams.add_hparam("depth", 1.0)
            return hparams

        @registry.register_model
        class OwnShare(Transformer):
            def __init__(self, hparams, features):
                super().__init__(hparams, features)
                self.read = hparams.max_dropped_share, hparams.warmth, hparams.depth
        """,
    )
    run = tmp_path / "run"
    flags = usr, f"--output_dir={run}", "--local_eval_frequency=0"
    names = *toy.flags, "--model=own_share", "--hparams_set=own_share"
    assert "max_dropped_share" in cli.fails("trainer", *flags, *names, "--hparams=max_length=4")
    short = "--hparams=max_length=4,t2t_max_dropped_share=1"
    cli("trainer", *flags, *names, short, "--train_steps=1")
    assert "depth: 1.0 before" in cli.fails("trainer", *flags, "--hparams=depth=2")
    cli("trainer", *flags, "--hparams=warmth=3", "--train_steps=2")
    model = t2t.load(run, checkpoint_path=1, t2t_usr_dir=tmp_path / "usr").model
    assert model.read == ("all of them", 3, 1)


def edited(run, change):
    """Changes the state and the arrays of a copy's one checkpoint."""
    [path] = run.glob("checkpoints/*.npz")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    state = json.loads(members["state"])
    change(state["hparams"], members)
    (run / "hparams.json").write_text(json.dumps(state["hparams"]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"state": json.dumps(state)}).items():
            archive.writestr(name, data)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED / "run", tmp_path / "run")


def test_in_a_released_run_a_later_name_is_the_users(released):
    edited(released, lambda hparams, _: hparams.update(cut_class_inputs=True))
    model = t2t.load(released)
    assert model.model.hparams.cut_class_inputs and not model.decoding.trained_cut


def test_a_released_classifier_with_an_untied_head_opens_without_its_idle_table(released):
    def untie(hparams, members):
        hparams["shared_embedding_and_softmax_weights"] = False
        for name in [each for each in members if "/embedding/table" in each]:
            members[name.replace("/embedding/", "/head/")] = members[name]

    expected = t2t.load(released).n_best(["red green"])
    edited(released, untie)
    assert t2t.load(released).n_best(["red green"]) == expected
