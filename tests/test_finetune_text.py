import itertools
import re
from unittest import mock

import finetune_text
import pytest
import torch
from recipes import labelled_csv, text_data

from . import attach_models as m

WORDS = {"good": ["fine", "warm"], "bad": ["dull", "slow"]}
THINGS = ["film", "plot", "cast", "book", "play"]
CLEAN = 'text,label\n"Fine, warm",1\nThe café; dull,0\n"A ""good"" one",1\nSlow,0\n'
READ = [("Fine, warm", "1"), ("The café; dull", "0"), ('A "good" one', "1"), ("Slow", "0")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The arguments for a tiny encoder in a folder, and reviews that one word decides."""
    from transformers import BertTokenizer

    folder = tmp_path_factory.mktemp("finetune")
    words = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "a",
        "very",
        *THINGS,
        *itertools.chain(*WORDS.values()),
    ]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    m.transformer("bert", initializer_range=0.1, num_hidden_layers=1).save_pretrained(folder)
    rows = [
        f"{start} {word} {thing},{label}"
        for label in WORDS
        for start, word, thing in itertools.product(["a", "a very"], WORDS[label], THINGS)
    ]
    (folder / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    return [str(folder / "reviews.csv"), "--model", str(folder), "--device", "cpu"]


@pytest.mark.parametrize("method", [*finetune_text.METHODS, "probdropblock --attention"])
def test_each_method_learns(method, files, capsys, tmp_path):
    from transformers import pipeline

    options = f"--method {method} --epochs 25 --learning-rate 0.005 --top 4 --save"
    finetune_text.main([*files, *options.split(), str(tmp_path)])
    out = capsys.readouterr().out
    assert "32 texts to train on and 8 held out" in out
    assert f"held-out accuracy with {method.split()[0]}: 100.0%" in out
    shares = [float(share) for share in re.findall(r"^ +([\d.]+)  [a-z]+ +seen \d+$", out, re.MULTILINE)]
    if method == "attentiondropout":
        assert len(shares) == 4
        assert shares == sorted(shares, reverse=True)
        assert shares[0] > 1
        assert (
            pipeline("text-classification", str(tmp_path), device="cpu")("a dull plot")[0]["label"] == "bad"
        )
    else:
        assert not shares


def _hub_repository(folder, task):
    """As on Hugging Face: Parquet files, and a card that lists them."""
    from datasets import ClassLabel, Dataset

    texts = [f"a {word} {thing}" for word in ("fine", "dull") for thing in THINGS]
    data = Dataset.from_dict(dict.fromkeys(task.columns, texts) | {"label": [0] * 5 + [1] * 5})
    card = ["---", "configs:", f"- config_name: {task.config}", "  data_files:"]
    for split in ("train", task.test):
        path = folder / task.config / f"{split}-00000-of-00001.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        data.cast_column("label", ClassLabel(names=["yes", "no"])).to_parquet(path)
        card += [f"  - split: {split}", f"    path: {task.config}/{split}-*"]
    (folder / "README.md").write_text("\n".join([*card, "---", ""]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "options", "layers"),
    [
        ("mnli", "--precision bfloat16", 5),
        ("qnli", "--method batchdropblock --runs 2", 5),
        ("rte", "--method none", 0),
        ("imdb", "--model bert-without-positions --layers 2 --hidden-size 8", 2),
        ("qqp", "--model bert-without-positions --layers 2 --hidden-size 8 --method dropout --fixed", 2),
    ],
)
def test_the_papers_tasks(task, options, layers, files, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    _hub_repository(tmp_path / "copy", text_data.TASKS[task])
    shared = [
        "--data-root",
        str(tmp_path / "copy"),
        "--tokenizer",
        files[2],
        "--epochs",
        "2",
        "--train-size",
        "8",
    ]
    with mock.patch.object(finetune_text, "train", wraps=finetune_text.train) as train:
        finetune_text.main([task, *files[1:], *shared, *options.split()])
    out, (model, data, _) = capsys.readouterr().out, train.call_args.args
    assert "8 texts to train on and 10 held out, in the classes ['yes', 'no']" in out
    assert re.search(r"held-out accuracy with \w+: [\d.]+%" + " ± " * ("--runs" in options), out)
    assert len(data.samples[0][0]) == (1 if task == "imdb" else 2)
    assert [layer.p for layer in m.layers(model).values()] == [0.1] * layers
    assert all(each.p == 0 for each in model.modules() if type(each) is torch.nn.Dropout)
    assert model.bert.embeddings.position_embeddings.weight.any() == ("--layers" not in options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        'sep=;\nLabel ;id; Text;\n\n1.0;7; Fine, warm ;\n0;8;"The cafe\u0301; dull";\n'
        '1;9;A "good" one\n0;1;Slow\n;;;'.encode(),
        'Reviews, March\rtext\tlabel\r"Fine,\nwarm"\t1\rThe café; dull\t0\rA "good" one\t1\rSlow\t0'.encode(),
        CLEAN.replace('"A', '\ufeff"Text",Label\n"A').encode(),
        'text,label\n"Fine, warm",1\nThe café; dull,0\nid,label,text\n7,1,A "good" one\n8,0,Slow'.encode(),
    ],
    ids=[
        "clean",
        "bom",
        "utf-16",
        "cp1252",
        "semicolons",
        "tabs",
        "joined",
        "joined and reordered",
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    examples = labelled_csv.read_examples(labelled_csv.decode(tmp_path / "a.csv", None), "text", "label")
    assert [(example.text, example.label) for example in examples] == READ


@pytest.mark.parametrize(
    ("text", "encoding", "option"),
    [
        ("Отличный фильм", "cp1251", "windows-1251"),
        ("好电影", "gbk", "gbk"),
        ("!!! ★★☆ ¯\\_(ツ)_/¯ 😀😀 ±§¶", "utf-8", None),
        ("5€", "utf-8", None),
        ("Ã© €", "utf-8", None),
    ],
)
def test_other_scripts(text, encoding, option, tmp_path):
    content = f"text,label\n{text},1\n"
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    assert labelled_csv.decode(tmp_path / "a.csv", option) == content


@pytest.mark.parametrize("encoding", ["utf_8", "cp1252", "utf_16"])
def test_an_encoding_that_is_assumed_is_named(encoding, tmp_path, capsys):
    content = "text,label\nOnly 5 €,1\n"
    (tmp_path / "a.csv").write_bytes(content.encode(encoding))
    assert labelled_csv.decode(tmp_path / "a.csv", None) == content
    assert re.findall(r"read as (\w+)", capsys.readouterr().err) == [encoding] * (encoding != "utf_8")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            CLEAN.replace("label", "stars"),
            [],
            r"column 'label' is missing: line 1 has \['text', 'stars'\].*--label-column",
        ),
        (CLEAN, ["--text-column", "review"], "column 'review' is missing"),
        (CLEAN.replace("label", "label,Label"), [], "column 'label' is there twice"),
        (CLEAN + "Fine,\n", [], "line 6 has the label ''"),
        (CLEAN + "Fine,N/A\nFair,N/A\n", [], "line 6 has the label 'N/A'"),
        (CLEAN + "Fine,postive\n", [], "only line 6 has the label 'postive'"),
        (CLEAN, ["--labels", "1", "2"], r"line 3 has the label '0'; use one of \['1', '2'\]"),
        (CLEAN + ",1\n", [], "line 6 has no text"),
        (CLEAN + "Fine, warm,1\n", [], "line 6 has more fields than the header"),
        (CLEAN + '"Fine,1\nSlow,0\n', [], "line 6: unexpected end of data"),
        (CLEAN.replace(",0", ",1"), [], "two classes or more"),
        ("", [], "is empty"),
        (None, [], "No such file"),
        (CLEAN, ["--encoding", "ascii"], "not text in ascii"),
        (CLEAN, ["--encoding", "utf-9"], "utf-9"),
    ],
)
def test_bad_files_are_named_before_a_model_is_loaded(content, options, message, tmp_path):
    if content is not None:
        (tmp_path / "a.csv").write_text(content, "utf-8")
    with pytest.raises(SystemExit, match=f"cannot use .*a.csv: .*{message}"):
        finetune_text.main([str(tmp_path / "a.csv"), "--model", str(tmp_path), *options])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--p 1.5", "p=1.5"),
        ("--epochs 0", "--epochs is 0"),
        ("--attention", "does not go with"),
        ("--label-column Text", "both"),
        ("--layers 2", "--layers does not go with"),
        ("--own-dropout replace", "use off"),
        ("--block-size 3", "drops no blocks"),
        ("--resume", "needs --checkpoints"),
    ],
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit):
        finetune_text.main(["a.csv", *options.split()])
    assert message in capsys.readouterr().err
