import json
import shutil
from dataclasses import replace

import pytest
import torch
from sacrebleu.metrics import BLEU
from torch.testing import assert_close

from trainstep.data import MULTI30K, load_multi30k
from trainstep.errors import TrainstepError
from trainstep.experiments import load_records
from trainstep.experiments.benchmarks.decoding import CTranslate2Peer
from trainstep.translation import Translator
from trainstep.translation.attention_maps import attention_maps
from trainstep.translation.translator import SHIPPED_MODEL

SENTENCES = [
    "Two men are cooking in a small kitchen.",
    "",
    "A dog runs.",
    " \u200b",
    "A girl reads.",
]


@pytest.fixture(scope="module")
def shipped():
    return Translator.load(device="cpu")


@pytest.mark.parametrize("beam", [1, 4])
def test_order_and_blanks_are_kept_and_neighbours_do_not_matter(beam, device):
    translator = Translator.load(device=device)
    together = translator.translate(SENTENCES, beam)
    assert together == [translator.translate([sentence], beam)[0] for sentence in SENTENCES]
    assert [bool(line) for line in together] == [True, False, True, False, True]
    assert "Küche" in together[0]
    assert "Hund" in together[2]


def test_a_translation_that_reaches_its_limit_is_reported(shipped):
    short = replace(shipped, style=replace(shipped.style, extra_length=-22))
    with pytest.warns(UserWarning, match="sentence 1: .* cut at its limit of 4 pieces"):
        assert short.translate(["", "A dog runs on the beach."], 1)[1].startswith("Ein Hund")


def test_batch_tokens_bounds_the_batches_and_changes_no_translation(shipped):
    expected, batches = shipped.translate(SENTENCES, 2), []
    layer = shipped.model.encoder[0]
    with layer.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0]))):
        assert shipped.translate(SENTENCES, 2, batch_tokens=28) == expected
    assert batches == [2, 1]
    with pytest.raises(TrainstepError, match="batch_tokens"):
        shipped.translate(SENTENCES, batch_tokens=0)


@pytest.mark.slow
def test_ctranslate2_runs_the_same_model(shipped):
    pytest.importorskip("ctranslate2", reason="needs CTranslate2, from the bench extra")
    sentences = SENTENCES[::2]
    theirs = CTranslate2Peer(shipped).translate(sentences, 1, batch_tokens=100)
    assert theirs == shipped.translate(sentences, 1)


def test_one_string_is_not_taken_for_a_list(shipped):
    with pytest.raises(TypeError, match="list of strings"):
        shipped.translate("A dog.")


def test_attention_maps_are_labelled_distributions(shipped):
    maps = attention_maps(shipped, "A dog runs on the beach.")
    for found in maps.values():
        assert found.weights.shape == (4, 4, len(found.queries), len(found.keys))
        assert_close(found.weights.sum(dim=-1), torch.ones(found.weights.shape[:-1]))
    assert (maps["decoder"].weights.triu(diagonal=1) == 0).all()
    cross = maps["cross"]
    given = attention_maps(shipped, "A dog.", *shipped.tokenizer.encode(["Eine Katze"]))
    assert given["cross"].queries == ["▁Eine", "▁Katze", "</s>"]
    read = cross.weights[-1, :, cross.queries.index("▁Hund")].mean(dim=0).argmax()
    assert cross.keys[read] == "▁dog"


@pytest.mark.parametrize(
    ("text", "message"),
    [(" \t\n", "nothing to translate"), ("A dog. A cat.", "in 2 parts"), ("A 🙂", "not know '🙂'")],
)
def test_attention_maps_need_one_known_sentence(shipped, text, message):
    with pytest.raises(TrainstepError, match=message):
        attention_maps(shipped, text)


def test_the_shipped_model_is_small_and_its_card_gives_the_recorded_scores():
    assert sum(path.stat().st_size for path in SHIPPED_MODEL.iterdir()) < 8e6
    card = (SHIPPED_MODEL / "README.md").read_text(encoding="utf-8")
    for score in load_records("multi30k-restart")[0]["figures"]["test"].values():
        assert f"{score['bleu']:.2f}" in card
        assert score["signature"] in card
    for name in ("multi30k-short", "multi30k-full", "multi30k-restart"):
        run = load_records(name)[0]["figures"]
        scores = run["searches"][0], run["chosen"], run["test"]["lowercased"]
        cells = [f"{run['averages'][0]['loss']:.3f}", *(f"{s['bleu']:.1f}" for s in scores)]
        (row,) = (line for line in card.splitlines() if line.startswith(f"| `{name}`"))
        assert row.endswith(f"| {' | '.join(cells)} |")


@pytest.mark.slow
@pytest.mark.skipif(not MULTI30K.on_disk(), reason="Multi30k is not in TRAINSTEP_DATA or the cache")
def test_the_shipped_model_earns_its_recorded_score(shipped):
    """A sample must repeat the record's counts, whose sum over all sentences is the card's BLEU."""
    text = load_multi30k("test").select(range(80))
    recorded = load_records("sentence-counts")[0]["figures"]["searches"]["beam 5"]
    rows = torch.tensor([list(map(int, row.split(","))) for row in recorded["counts"].split()])
    ours = BLEU(lowercase=True).corpus_score(shipped.translate(text.source), [text.target])
    expected = rows[:80].sum(dim=0).tolist()
    assert [ours.sys_len, ours.ref_len, *ours.counts] == pytest.approx(expected, abs=3)
    trained = load_records("multi30k-restart")[0]["figures"]["test"]["lowercased"]["bleu"]
    assert recorded["bleu"] == pytest.approx(trained, abs=0.05)


def with_config(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", lambda content: content[:40], "config.json is damaged"),
        ("config.json", lambda content: b"[]", "not a trainstep model"),
        ("config.json", with_config(version=99), "format 99.*upgrade"),
        ("config.json", with_config(transformer={"vocab_size": 9}), "config.json is damaged"),
        ("config.json", with_config(transformer={"vocab_size": 10**7}), "a larger model"),
        ("tokenizer.model", lambda content: content[:-1], "tokenizer.model is damaged"),
        ("model.safetensors", lambda content: content[:-1], "model.safetensors is damaged"),
    ],
)
def test_a_damaged_model_folder_is_named(name, damage, message, finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "model")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(TrainstepError, match=message):
        Translator.load(folder)
