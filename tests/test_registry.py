import pytest

from t2t import UserError, registry


@pytest.mark.parametrize(
    ("camel", "snake"),
    [
        ("TranslateEndeWmt32k", "translate_ende_wmt32k"),
        ("Img2ImgTransformer", "img2_img_transformer"),
        ("TranslateEndeMulti30kTok", "translate_ende_multi30k_tok"),
        ("LSTMSeq2seqAttention", "lstm_seq2seq_attention"),
        ("SentimentIMDB", "sentiment_imdb"),
        ("transformer_base", "transformer_base"),
    ],
)
def test_names_become_snake_case(camel, snake):
    assert registry.snake_case(camel) == snake


def test_two_registrations_of_a_name_give_both_origins():
    table = registry.Registry("thing")

    @table.register("same")
    def first(): ...

    with pytest.raises(UserError, match=r"first \(.*test_registry.py:\d+\) and by .*second \("):

        @table.register("same")
        def second(): ...

    assert table["same"] is first


def test_an_unknown_name_gives_the_nearest_and_not_all():
    with pytest.raises(UserError, match="Did you mean transformer_base") as raised:
        registry.hparams("transformer_bse")
    assert len(str(raised.value)) < 250


def test_each_lookup_gives_fresh_hparams():
    registry.hparams("transformer_base").hidden_size = 1
    assert registry.hparams("transformer_base").hidden_size == 512


def test_registry_help_lists_all_three_kinds(cli):
    out = cli("trainer", "--registry_help").out
    for name in *registry.list_problems(), *registry.list_models(), *registry.list_hparams():
        assert f"\n  {name}" in out
    assert {"g2p_cmudict", "sentiment_imdb", "transformer", "transformer_big"} <= set(out.split())
