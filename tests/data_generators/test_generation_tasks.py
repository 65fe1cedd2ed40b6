import json
import sys

import pytest

from tests.helpers import files_flags, toy_pairs, user_dir

PAIRS = [*toy_pairs(300), ("no target", "")]

THREADS = "--beam_options=--direct_num_workers=2 --direct_running_mode=multi_threading"


def contents(folder):
    """Every visible file of the data directory, byte for byte, and the manifest's statistics."""
    files = {path.name: path.read_bytes() for path in (folder / "data").glob("[!.]*")}
    manifest = json.loads(files.pop("text2text_files.manifest.json"))
    assert len(files) == 3 and not list(folder.glob("data/.*parts*"))
    return files, manifest["splits"]


@pytest.fixture(scope="module")
def plain(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    cli("datagen", *files_flags(folder, PAIRS, vocab_type="tokens"))
    return contents(folder)


@pytest.mark.parametrize(
    "how",
    [["--num_concurrent_processes=2"], ["--num_tasks=3", THREADS]],
    ids=["processes", "beam"],
)
def test_the_shards_are_those_of_one_process(cli, plain, tmp_path, how):
    err = cli("datagen", *files_flags(tmp_path, PAIRS, vocab_type="tokens"), *how).err
    assert contents(tmp_path) == plain and "skipped 1 sample(s) with an empty side" in err


def test_a_job_array_ends_with_its_last_task(cli, plain, tmp_path):
    flags = [*files_flags(tmp_path, PAIRS, vocab_type="tokens"), "--num_tasks=3"]
    for task, left in (2, 2), (0, 1), (0, 1):
        assert f"{left} task(s) are still to end" in cli("datagen", *flags, f"--task_id={task}").err
    assert "datagen" in cli.fails("trainer", *flags[:2], "--dry_run")
    cli("datagen", *flags, "--task_id=1")
    assert contents(tmp_path) == plain
    assert "is up to date" in cli("datagen", *flags, "--task_id=1").err


def test_tasks_that_see_other_samples_are_refused(cli, tmp_path):
    code = """
    @registry.register_problem
    class NeverTheSame(text_problems.Text2SelfProblem):
        is_generate_per_split = True
        vocab_type = "bytes"

        def generate_samples(self, data_dir, tmp_dir, dataset_split):
            return ({"targets": str(x)} for x in np.random.default_rng().random(4))
    """
    flags = [user_dir(tmp_path, code), "--problem=never_the_same", f"--data_dir={tmp_path}/data"]
    cli("datagen", *flags, "--num_tasks=2", "--task_id=0")
    assert "gave the tasks other samples" in cli.fails(
        "datagen", *flags, "--num_tasks=2", "--task_id=1"
    )
    assert not list(tmp_path.glob("data/[!.]*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task_id=0"], "each of those needs it"),
        (["--task_id=2", "--num_tasks=2"], "from 0 to 1"),
        (["--beam", "--num_concurrent_processes=2"], "only one of"),
        (["--num_concurrent_processes=9999"], "from 1 to 512 tasks"),
        (["--num_tasks=2", "--beam_options=--runner=Nope"], "In --beam_options"),
    ],
)
def test_bad_flags(cli, tmp_path, flags, message):
    assert message in cli.fails(
        "datagen", *files_flags(tmp_path, PAIRS, vocab_type="bytes"), *flags
    )


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    assert "pip install '.[beam]'" in cli.fails("datagen", "--beam", "--num_tasks=2")
