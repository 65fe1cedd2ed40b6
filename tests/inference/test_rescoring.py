import json

import pytest
import sacrebleu

import t2t
from tests.helpers import TINY, toy_pairs

SOURCES, REFERENCES = map(list, zip(*toy_pairs(40, "dev"), strict=True))


@pytest.fixture(scope="module")
def latent(cli, toy, tmp_path_factory):
    run = tmp_path_factory.mktemp("latent")
    cli(
        "trainer",
        *(*toy.flags, f"--output_dir={run}", "--train_steps=150", "--local_eval_frequency=0"),
        *("--model=transformer_ae", "--hparams_set=transformer_ae_tiny"),
        f"--hparams={TINY},num_prior_layers=1,num_compress_steps=1,z_size=5",
    )
    return run


def test_a_latent_models_bleu_is_that_of_decoding_the_sources_alone(cli, latent):
    flags = f"--output_dir={latent}", "--decode_hparams=beam_size=1"
    lines = cli("decoder", *flags, stdin="\n".join(SOURCES).encode()).lines
    expected = sacrebleu.corpus_bleu(lines, [REFERENCES]).score
    assert 0 < json.loads(cli("eval", *flags).out)["bleu"] == pytest.approx(expected)


def test_another_run_chooses_among_the_candidates(cli, latent, trained):
    teacher, expected = t2t.load(trained), []
    proposed = t2t.load(latent).n_best(SOURCES, beam_size=5)
    for source, candidates in zip(SOURCES, proposed, strict=True):
        texts = list({each.text for each in candidates})
        scores = teacher.score([source] * len(texts), texts)
        scores = [
            x / ((6 + len(text.split())) / 6) ** 0.6 for x, text in zip(scores, texts, strict=True)
        ]
        expected.append(max(zip(scores, texts, strict=True)))
    assert any(text != own[0].text for (_, text), own in zip(expected, proposed, strict=True))
    lines = cli(
        "decoder",
        *(f"--output_dir={latent}", f"--rescore_with={trained}"),
        "--decode_hparams=beam_size=5,write_beam_scores=true",
        stdin="\n".join(["", *SOURCES]).encode(),
    ).lines
    found = [(pytest.approx(float(b), abs=1e-4), a) for a, b in (x.split("\t") for x in lines[1:])]
    assert lines[0] == "" and found == expected
