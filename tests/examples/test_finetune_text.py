import contextlib
import io
import itertools
import math
import random
import re
import shutil
from pathlib import Path
from unittest import mock

import finetune_text
import pytest
import torch
from recipes import checkpoints, labelled_csv, ranks, text_data, text_files

from tests import attach_models as m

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
    assert "34 texts to train on and 6 held out" in out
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
    for layer in m.layers(model).values():
        assert task != "mnli" or (layer.causal, layer.max_saliency) == (False, math.inf)
    assert all(each.p == 0 for each in model.modules() if type(each) is torch.nn.Dropout)
    assert model.bert.embeddings.position_embeddings.weight.any() == ("--layers" not in options)


def read(content, folder, encoding=None):
    (folder / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    lines = text_files.read_lines(folder / "a.csv", encoding)
    return [(example.text, example.label) for example in labelled_csv.read_examples(lines, "text", "label")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        'sep=;\nLabel ;id; Text;\n\n1.0;7; Fine, warm ;\n0;8;"The cafe\u0301; dull";\n'
        '1;9;A "good" one\n0;1;Slow\n;;;'.encode(),
        'Reviews, March\rtext\tlabel\r"Fine,\nwarm"\t1\rThe café; dull\t0\rA "good" one\t1\rSlow\t0'.encode(),
        '# text and label\ntext|label\nFine, warm|1\nThe café; dull|0\nA "good" one|1\nSlow|0'.encode(),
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
        "bars",
        "joined",
        "joined and reordered",
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert read(content, tmp_path) == READ


@pytest.mark.parametrize(
    ("text", "encoding", "option"),
    [
        ("Отличный фильм", "cp1251", None),
        ("好电影", "gbk", None),
        ("Świetny film", "cp1250", "windows-1250"),
        ("!!! ★★☆ ¯\\_(ツ)_/¯ 😀😀 ±§¶", "utf-8", None),
        ("5€", "utf-8", None),
        ("Ã© €", "utf-8", None),
        ("Only 5 €", "cp1252", None),
        ("Only 5 €", "utf-16", None),
    ],
)
def test_other_scripts_are_read_and_a_guess_is_named(text, encoding, option, tmp_path, capsys):
    assert read(f"text,label\n{text},1\n".encode(encoding), tmp_path, option) == [(text, "1")]
    assert ("is read as" in capsys.readouterr().err) == (not option and "utf" not in encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_long_text_and_an_accent_after_it_are_read(encoding, tmp_path):
    text = "fine, " * 50_000 + "warm"
    content = f'text,label\n"{text}",1\nThe café,0\n'.encode(encoding)
    assert read(content, tmp_path) == [(text, "1"), ("The café", "0")]


def test_a_text_of_several_lines_may_hold_separators_and_labels(tmp_path):
    content = 'text,label\n"Long, good\nand warm\nall, told",good\nSlow,bad\n'
    assert read(content, tmp_path) == [("Long, good and warm all, told", "good"), ("Slow", "bad")]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("order", ["text label", "label text", "id text label note"])
@pytest.mark.parametrize("last", ['a 12"', '"so so', 'a 12" disc', "no quote"])
def test_stray_quotes_join_no_rows(separator, order, last, tmp_path):
    texts = ['"Fine', "Dull", "Warm", "Slow", "Long", last]
    rows = [
        {"text": text, "label": index % 2, "id": index + 10, "note": "x"} for index, text in enumerate(texts)
    ]
    lines = [order.split(), *([str(row[name]) for name in order.split()] for row in rows)]
    with pytest.raises(ValueError, match=r"line 2\b.*quote the whole text"):
        read("\n".join(map(separator.join, lines)), tmp_path)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["1", "1,000", "1.000", "1 000", "10"], 5),
        (["1", "1.0", "1,0", "1.00", "1.000000", "1E+00"], 1),
        (["1500", "1.5E+03", "1.500E+03"], 1),
        (["12345678901234567.0", "12345678901234568.0", "12345678901234568"], 2),
    ],
)
def test_labels_are_one_class_only_if_they_are_surely_one_number(labels, classes, tmp_path):
    rows = read("text;label\n" + "".join(f"Fine;{label}\n" for label in labels), tmp_path)
    assert len({label for _, label in rows}) == classes


@pytest.mark.parametrize(
    ("labels", "allowed"), [("na eu", ["NA", "EU"]), ("0 1 other", ["0", "1", "other"]), ("1 2 3+", None)]
)
def test_a_label_that_might_be_missing_is_a_class_if_it_is_listed(labels, allowed):
    examples = [labelled_csv.Example(2, "Fine", label) for label in labels.split() * 2]
    assert labelled_csv.check_labels(examples, allowed) == sorted(labels.split())


def test_a_terminal_that_lacks_a_letter_gets_an_escape():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        ranks.say("café")
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"


def sides(rows, folder):
    """The texts that are trained on, and those that are held out."""
    (folder / "a.csv").write_text("\n".join(["text,label", *(f"{text},{label}" for text, label in rows)]))
    texts = text_data.load(finetune_text.parse_arguments([str(folder / "a.csv")]))
    return [[text for (text,), _ in side] for side in (texts.train, texts.test)]


def test_copies_of_a_text_are_on_one_side_whatever_their_label_case_or_spacing(tmp_path):
    labels = random.Random(0)
    spellings = ("film {}", "film {}", "Film  {}", "FILM\N{NO-BREAK SPACE}{} ")
    rows = [(each.format(number), labels.randrange(2)) for each in spellings for number in range(1000)]
    train, test = sides(rows, tmp_path)
    assert len(train) + len(test) == 4000
    assert not {text.lower() for text in train} & {text.lower() for text in test}
    assert len(test) / 4000 == pytest.approx(0.2, abs=0.04)


def test_a_rows_side_does_not_depend_on_the_other_rows(tmp_path):
    rows = [(f"film {number}", number % 2) for number in range(100)]
    held_out = set(sides(rows, tmp_path)[1])
    assert set(sides([("new", 1), *reversed(rows)], tmp_path)[1]) - {"new"} == held_out
    assert set(sides(rows[:50], tmp_path)[1]) == held_out & {text for text, _ in rows[:50]}


@pytest.fixture
def interrupted(files, tmp_path):
    """The arguments that resume a run of which three epochs in four are done."""
    shutil.copy(files[0], tmp_path / "a.csv")
    options = f"--method dropblock --epochs 4 --batch-size 4 --resume --checkpoints {tmp_path}"
    arguments = [str(tmp_path / "a.csv"), *files[1:], *options.split()]

    def save_and_stop(options, parts, epochs, save=checkpoints.save):
        save(options, parts, epochs)
        if epochs == 3:
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
        finetune_text.main(arguments)
    return arguments


@pytest.mark.parametrize("change", [lambda rows: rows[::2], lambda rows: [*rows, *rows, "warm,good"]])
def test_a_run_resumed_on_other_rows_still_ends_its_schedules(change, interrupted, tmp_path):
    header, *rows = (tmp_path / "a.csv").read_text().splitlines()
    (tmp_path / "a.csv").write_text("\n".join([header, *change(rows)]))
    with mock.patch.object(finetune_text, "train", wraps=finetune_text.train) as train:
        finetune_text.main(interrupted)
    assert {layer.p for layer in m.layers(train.call_args.args[0]).values()} == {0.1}
    assert torch.load(tmp_path / "dropblock-seed0.pt")["optimizer"]["param_groups"][0]["lr"] == 0


def test_a_run_is_not_resumed_with_other_classes_or_another_split(interrupted, tmp_path):
    content = (tmp_path / "a.csv").read_text()
    (tmp_path / "a.csv").write_text(content.replace(",bad", ",poor"))  # which swaps the classes' numbers
    with pytest.raises(SystemExit, match="was trained on other classes"):
        finetune_text.main(interrupted)
    (tmp_path / "a.csv").write_text(content)
    saved = torch.load(tmp_path / "dropblock-seed0.pt")
    del saved["options"]["classes"]  # as in 0.2.0
    torch.save(saved, tmp_path / "dropblock-seed0.pt")
    with pytest.raises(SystemExit, match="held out other rows"):
        finetune_text.main(interrupted)


def test_no_model_is_saved_over_another(files, tmp_path):
    saving = [*files, "--epochs", "1", "--runs", "2", "--save"]
    finetune_text.main([*saving, str(tmp_path)])
    for folder in (tmp_path, Path(files[2])):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(SystemExit, match=r"holds a model's config\.json"):
            finetune_text.main([*saving, str(folder)])
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            CLEAN.replace("label", "stars"),
            [],
            "no line has the columns 'text' and 'label', and the first is 'text,stars'.*--label-column",
        ),
        (CLEAN, ["--text-column", "review"], "no line has the columns 'review' and"),
        (CLEAN.replace("label", "label,Label"), [], "column 'label' is there twice"),
        (CLEAN + "Fine,\n", [], "line 6 has the label ''"),
        (CLEAN + "Fine,N/A\nFair,N/A\n", [], "line 6 has the label 'N/A'"),
        *(
            (
                CLEAN + f"Fine,{missing}\nFair,{missing}\n",
                [],
                f"line 6 has the label '(?i:{re.escape(missing)})'",
            )
            for missing in ("NA", "<NA>", ".", "-", "None", "?")
        ),
        ("text,label\na,yes\nb,NA\nc,no\nd,NA\ne,yes\nf,no\n", [], "line 3 has the label 'na'.*--labels"),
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
