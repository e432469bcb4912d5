"""The translation recipe, for a few steps on small files."""

import itertools
import math
import re
from unittest import mock

import pytest
import torch
import translate
from recipes import checkpoints, parallel_text, translator

from tests import attach_models as m
from tests.support.torchrun import torchrun

WORDS = [
    {"ich": "I", "wir": "we", "sie": "they"},
    {"sehen": "see", "hören": "hear", "mögen": "like"},
    {"zwei": "two", "drei": "three", "viele": "many"},
    {"Hunde": "dogs", "Vögel": "birds", "Züge": "trains", "Kühe": "cows"},
]
PAIRS = [
    tuple(" ".join(side) for side in zip(*words, strict=True))
    for words in itertools.product(*(each.items() for each in WORDS))
]
TINY = "--layers 1 --hidden-size 32 --heads 2 --own-dropout off --batch-size 16 --beams 2 --device cpu"


def write(folder, name, pairs):
    paths = [folder / f"{name}.de", folder / f"{name}.en"]
    for path, sentences in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(sentences) + "\n", "utf-8")
    return list(map(str, paths))


@pytest.fixture
def files(tmp_path):
    return [*write(tmp_path, "train", PAIRS), "--test", *write(tmp_path, "test", PAIRS[::11]), *TINY.split()]


def bleu(out):
    return float(re.search(r"BLEU with \w+: ([\d.]+)", out)[1])


def test_it_learns_and_the_saved_model_translates(files, tmp_path, capsys):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    translate.main([*files, "--epochs", "20", "--learning-rate", "0.01", "--save", str(tmp_path / "model")])
    out = capsys.readouterr().out
    assert "98 pairs to train on and 10 to test\n10 left out" in out
    assert "BLEU of a copy of the source: 0.00" in out
    assert bleu(out) > 90
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    tokens = model.generate(**tokenizer("wir sehen drei Züge", return_tensors="pt"), max_new_tokens=9)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True).strip() == "we see three trains"
    with pytest.raises(SystemExit, match="holds a model's"):
        translate.main([*files, "--save", str(tmp_path / "model")])


@pytest.mark.parametrize("method", translate.METHODS[1:])
def test_no_later_token_reaches_the_decoders_earlier_outputs(method, files):
    options = translate.parse_arguments([*files, "--method", method, "--p", "0.3"])
    tokenizer = translator.learn_vocabulary(PAIRS, 400)
    model = translator.build(options, tokenizer)

    def logits(ending):
        torch.manual_seed(0)
        inputs, _ = translate.collate(tokenizer, 16, [("wir sehen", f"we see {ending}")] * 8)
        return model(**inputs).logits

    one, other = logits("two dogs"), logits("many cows")
    assert torch.equal(one[:, :3], other[:, :3])
    assert not torch.equal(one[:, 3:], other[:, 3:])
    layers = list(m.layers(model).values())
    assert len(layers) == 2
    if method == "probdropblock":
        assert [(each.causal, each.max_saliency) for each in layers] == [(False, math.inf), (True, math.inf)]


def test_padding_is_neither_attended_to_nor_predicted():
    tokenizer = translator.learn_vocabulary(PAIRS, 400)
    inputs, labels = translate.collate(tokenizer, 16, [("wir", "we"), ("wir sehen", "we see")])
    we, see, end = tokenizer("we see").input_ids
    assert labels.tolist() == [[we, end, -100], [we, see, end]]
    assert inputs["decoder_input_ids"][1].tolist() == [tokenizer.bos_token_id, we, see]
    assert (
        inputs["attention_mask"].tolist() == inputs["decoder_attention_mask"].tolist() == [[1, 1, 0], [1] * 3]
    )


def test_a_resumed_run_equals_the_unbroken_one_unless_its_vocabulary_changed(files, tmp_path):
    def run(folder):
        translate.main([*files, "--epochs", "2", "--resume", "--checkpoints", str(tmp_path / folder)])
        return torch.load(tmp_path / folder / "probdropblock-seed0.pt")["model"]

    def save_and_stop(*arguments, save=checkpoints.save):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
        run("broken")
    torch.testing.assert_close(run("broken"), run("unbroken"), rtol=0, atol=0)
    write(tmp_path, "train", [*PAIRS, ("Katzen", "cats")])
    with pytest.raises(SystemExit, match="other classes or tokens"):
        run("broken")


@pytest.mark.slow
def test_under_torchrun(files):
    out, _ = torchrun("examples/translate.py", *files, "--epochs=20", "--learning-rate=0.01")
    assert bleu(out) > 90


@pytest.mark.parametrize(
    "content",
    [
        "Tee & Kaffee\nSchöne Grüße\n".encode(),
        "Tee & Kaffee\r\nSchöne Grüße\r\n\r\n".encode("cp1252"),
        "Tee &\N{LINE SEPARATOR}Kaffee\nSchöne Grüße".encode("utf-16"),
        "Tee & Kaf@@ fee\nSchö@@ ne Grü@@ ße\n".encode(),
        "<url>a</url>\n<talkid>1</talkid>\n<title>Tee</title>\nTee & Kaffee\nSchöne Grüße\n".encode(),
        '<mteval>\n<doc docid="1">\n<seg id="1"> Tee &amp; Kaffee </seg>\n<seg id="2"> Schöne Grüße </seg>\n'
        "</doc>\n</mteval>\n".encode(),
    ],
    ids=["clean", "windows", "utf-16", "subwords", "tags", "xml"],
)
def test_files_as_they_come(content, tmp_path):
    (tmp_path / "a.de").write_bytes(content)
    (tmp_path / "a.en").write_text('"Tea and coffee\nKind regards"\n')
    pairs = parallel_text.read_pairs(tmp_path / "a.de", tmp_path / "a.en", None)
    assert pairs == [("Tee & Kaffee", '"Tea and coffee'), ("Schöne Grüße", 'Kind regards"')]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_a_stray_cr_shifts_no_pair(end, tmp_path):
    (tmp_path / "a.de").write_bytes(end.join(["guten\rTag", "ja", "gute Nacht", ""]).encode())
    (tmp_path / "a.en").write_bytes(end.join(["good day", "yes", "good\rnight", ""]).encode())
    pairs = parallel_text.read_pairs(tmp_path / "a.de", tmp_path / "a.en", None)
    assert pairs == [("guten Tag", "good day"), ("ja", "yes"), ("gute Nacht", "good night")]


def test_lines_may_all_end_in_cr_but_then_an_lf_is_named(tmp_path):
    (path := tmp_path / "a").write_bytes(b"a\rb c\rd\r")
    assert parallel_text.read_pairs(path, path, None) == [("a", "a"), ("b c", "b c"), ("d", "d")]
    path.write_bytes(b"a\rb\nc\rd\r")
    with pytest.raises(ValueError, match="line 2 has an LF"):
        parallel_text.read_pairs(path, path, None)


def test_without_test_files_a_sources_side_depends_on_it_alone(tmp_path):
    def load(pairs):
        return parallel_text.load(translate.parse_arguments(write(tmp_path, "a", pairs)))

    corpus = load(PAIRS)
    copies = [(source.upper(), "another translation") for source, _ in PAIRS]
    longer = load([("leer", ""), *copies, *PAIRS])
    assert sorted(corpus.train + corpus.test) == sorted(PAIRS)
    assert [pair for pair in longer.test if pair in PAIRS] == corpus.test
    assert (len(longer.train), len(longer.test)) == (2 * len(corpus.train), 2 * len(corpus.test))
    assert longer.left_out == 1


def test_bad_input_is_named(files, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"train\.de has 108 sentences and .*test\.en has 10"):
        translate.main([files[0], files[4]])
    with pytest.raises(SystemExit, match="0 pairs to train on"):
        translate.main([*files[:3], *files[:2]])
    with pytest.raises(SystemExit, match="No such file"):
        translate.main([files[0], str(tmp_path / "missing")])
    with pytest.raises(SystemExit):
        translate.main([*files, "--heads", "5"])
    assert "a multiple of the 5 heads" in capsys.readouterr().err
