"""The vision example, and its recipes for a few steps on small files in each data set's real format."""

import pickle
import re
import struct
from unittest import mock

import numpy as np
import pytest
import torch
import train_vision
from PIL import Image
from recipes import checkpoints, step_times, training

import structdrop as sd
from tests import attach_models as m
from tests.support.targets import needs_gpu
from tests.support.torchrun import torchrun
from tools import ptx

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = [0, 1, 0, 1]


def accuracies(out):
    return [float(each) for each in re.findall(r"^\w[\w ]+ ([\d.]+)% +[\d.]+ ms$", out, re.MULTILINE)]


def test_by_default_it_learns_on_the_tuned_backend(capsys, monkeypatch):
    monkeypatch.setattr(step_times, "STEPS", 2)
    train_vision.main(["--epochs", "5", "--device", "cpu"])
    out = capsys.readouterr().out
    assert "backend: cpu, processes: 1" in out
    assert [accuracy > 85 for accuracy in accuracies(out)] == [True, True]
    assert re.search(r"^torchvision DropBlock2d +\(timed only\) +[\d.]+ ms$", out, re.MULTILINE)
    assert re.search(r"[-+]\d+% with ProbDropBlock, [-+]\d+% with torchvision's DropBlock.\n$", out)


@pytest.mark.filterwarnings("ignore:cooldown=")
def test_torchvision_is_timed_on_the_same_batches_sites_rate_and_block(monkeypatch, tmp_path, capsys):
    from torchvision.ops import DropBlock2d

    models, batches = [], []

    def one_step(model, data, options, weight_decay):
        models.append(model)
        model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
        next(training.training_steps(model, data, options, weight_decay))
        yield (0.020, 0.021, 0.030)[len(models) - 1]

    monkeypatch.setattr(step_times, "training_steps", one_step)
    options = "--epochs 1 --train-size 16 --batch-size 8 --p 0.2 --device cpu --checkpoints"
    train_vision.main([*options.split(), str(tmp_path)])
    assert "+5% with ProbDropBlock, +50% with torchvision's" in capsys.readouterr().out
    assert [torch.equal(batch, batches[0]) for batch in batches] == [True] * 3
    plain, ours, theirs = models
    assert not m.layers(plain)
    assert not m.layers(theirs)
    sites = {name.split(".")[0]: (each.p, each.block_size) for name, each in m.layers(ours).items()}
    assert sites == dict.fromkeys("2345", (0.2, 3))
    layers = {name: each for name, each in theirs.named_modules() if isinstance(each, DropBlock2d)}
    assert {name.removesuffix(".1"): (each.p, each.block_size) for name, each in layers.items()} == sites
    assert {path.name for path in tmp_path.iterdir()} == {"none-seed0.pt", "probdropblock-seed0.pt"}


@pytest.mark.filterwarnings("ignore:cooldown=")
def test_a_block_that_torchvision_refuses_loses_no_result(capsys):
    train_vision.main([*TINY.split(), "--block-size", "2"])
    out = capsys.readouterr().out
    assert len(accuracies(out)) == 2
    assert "torchvision's DropBlock was not timed: block size should be odd" in out


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    options = ["--method=dropblock", "--epochs=5", "--device=cpu", "--recalibrate", "--checkpoints", tmp_path]
    out, _ = torchrun("examples/train_vision.py", *options)
    assert "backend: cpu, processes: 2" in out
    assert [85 < accuracy <= 100 for accuracy in accuracies(out)] == [True]
    assert [path.name for path in tmp_path.iterdir()] == ["dropblock-seed0.pt"]


@pytest.mark.slow
def test_no_thread_of_gloos_is_left_to_abort_the_exit(tmp_path):
    script = tmp_path / "threads.py"
    script.write_text(
        "import pathlib, sys; sys.path.insert(0, 'examples'); import train_vision\n"
        "train_vision.main('--method dropblock --epochs 1 --train-size 64 --device cpu'.split())\n"
        "print([each.read_text() for each in pathlib.Path('/proc/self/task').glob('*/comm')])"
    )
    out, _ = torchrun(script)
    assert "python" in out
    assert "gloo" not in out


@pytest.mark.slow
def test_in_bfloat16_the_compiled_triton_kernels_give_the_references_losses():
    """The model is channels_last, and its last stage has 64 channels on a map of 4x4."""

    def losses():
        options = "--method probdropblock --fixed --p 0.2 --precision bfloat16 --device cpu"
        seen, cross_entropy = [], training.F.cross_entropy
        with mock.patch.object(
            training.F, "cross_entropy", lambda *a: seen.append(cross_entropy(*a)) or seen[-1]
        ):
            train_vision.main(f"{options} --epochs 1 --train-size 16 --batch-size 4".split())
        return [loss.item() for loss in seen]

    with sd.use_backend("reference"):
        expected = losses()
    with ptx.running() as launches, torch.profiler.profile(record_shapes=True) as profile:
        assert losses() == expected
    assert len(set(expected)) == 4
    # The pooling makes the last block's gradient NCHW, but that block puts it back in channels_last.
    backward = 4 * ["apply_interleaved_kernel"]
    assert [each.name for each in launches] == 4 * (4 * ["strip_kernel"] + backward)
    fused = [event.input_shapes[0] for event in profile.events() if event.name == "AddRelu"]
    assert fused == 4 * [[4, 16, 16, 16], [4, 32, 8, 8], [4, 32, 8, 8], [4, 64, 4, 4]]


@needs_gpu
@pytest.mark.gpu
def test_on_a_gpu_it_learns_in_bfloat16_on_triton(capsys):
    train_vision.main(["--epochs", "5", "--device", "cuda", "--precision", "bfloat16"])
    out = capsys.readouterr().out
    assert "backend: triton" in out
    assert [accuracy > 85 for accuracy in accuracies(out)] == [True, True]


def _cifar(root, name):
    from torchvision import datasets

    kind = getattr(datasets, name.upper())
    (folder := root / kind.base_folder).mkdir()
    labels = "labels" if name == "cifar10" else "fine_labels"
    for file, _ in kind.train_list + kind.test_list:
        batch = {"data": PIXELS.transpose(0, 3, 1, 2).reshape(4, -1), labels: LABELS}
        (folder / file).write_bytes(pickle.dumps(batch, 2))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["cat", "dog"]}, 2))


def _idx(root, _):
    (folder := root / "FashionMNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 0x803, 4, 28, 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(header + PIXELS[:, :28, :28, 0].tobytes())
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 4) + bytes(LABELS))


def _folder(root, name):
    for part in ("train", "val"):
        for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            (folder := root / name / part / f"n{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).convert("L" if index else "RGB").save(folder / f"{index}.JPEG")
            (folder / f"._{index}.JPEG").write_text("what macOS adds")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "data", "options", "blocks", "millions"),
    [
        (_cifar, "cifar10", "--model resnet50 --method batchdropblock --fixed", 16, 23.5),
        (_cifar, "cifar100", "--model wideresnet28 --method dropblock --image-size 8", 12, 36.5),
        (_idx, "fashion-mnist", "--model pvt_v2_b1 --method probdropblock --precision bfloat16", 8, 0.8),
        (_idx, "fashion-mnist", "--model resnet50 --method dropout --image-size 72", 16, 23.5),
        (_folder, "photos", "--model pvt_v2_b1 --method dropout --image-size 72", 8, 13.5),
    ],
)
def test_recipe(write, data, options, blocks, millions, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # The checksums are those of the whole data sets.
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    write(tmp_path, data)
    shared = f"--data {data} --epochs 1 --train-size 4 --batch-size 2 --cooldown 0 --device cpu "
    shared += "" if write is _folder else "--data-root . "
    with mock.patch.object(train_vision, "training_steps", wraps=train_vision.training_steps) as train:
        train_vision.main((shared + options).split())
    model = train.call_args.args[0]
    assert len(accuracies(capsys.readouterr().out)) == 1
    assert [layer.p > 0 for layer in m.layers(model).values()] == [True] * blocks
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == millions
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


TINY = "--epochs 2 --train-size 16 --batch-size 8 --image-size 8 --device cpu"


@pytest.mark.filterwarnings("ignore:cooldown=")
def test_the_two_models_take_turns_cool_down_and_end_as_they_would_alone(tmp_path):
    steps = []

    def note_steps(model, data, options, weight_decay, training_steps=train_vision.training_steps):
        for seconds in training_steps(model, data, options, weight_decay):
            steps.append((options.method, {round(layer.p, 3) for layer in m.layers(model).values()}))
            torch.rand(1)  # as a run with augmentation does
            yield seconds

    def weights(folder, *more):
        train_vision.main([*TINY.split(), "--checkpoints", str(tmp_path / folder), *more])
        return torch.load(tmp_path / folder / "probdropblock-seed0.pt")["model"]

    with mock.patch.object(train_vision, "training_steps", note_steps):
        together = weights("together")
        assert steps[::2] == [("none", set())] * 4
        assert steps[1::2] == [("probdropblock", {p}) for p in (0.033, 0.067, 0, 0)]
        torch.testing.assert_close(together, weights("alone", "--method=probdropblock"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"), [("--cooldown 1", "under 1"), ("--cooldown 0.1 --fixed", "leave out --cooldown")]
)
def test_a_bad_cooldown_is_named(options, message, capsys):
    with pytest.raises(SystemExit):
        train_vision.main(options.split())
    assert message in capsys.readouterr().err


def test_a_run_that_is_interrupted_and_resumed_equals_the_unbroken_one(tmp_path):
    def run(folder, *more):
        options = (
            "--method probdropblock --epochs 3 --train-size 16 --batch-size 8 --image-size 8 --device cpu"
        )
        train_vision.main([*options.split(), "--checkpoints", str(tmp_path / folder), *more])
        return torch.load(tmp_path / folder / "probdropblock-seed0.pt")["model"]

    def save_and_stop(*arguments, save=checkpoints.save):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
        run("broken")
    with pytest.raises(SystemExit, match="exists; pass --resume"):
        run("broken")
    with pytest.raises(SystemExit, match=r"made with --p 0\.1, not 0\.3"):
        run("broken", "--resume", "--p", "0.3")
    torch.testing.assert_close(run("broken", "--resume"), run("unbroken"), rtol=0, atol=0)


def test_a_run_is_not_resumed_with_other_classes(tmp_path):
    _folder(tmp_path, "photos")
    options = f"--data {tmp_path}/photos --method none --epochs 1 --image-size 8 --checkpoints {tmp_path}"
    train_vision.main([*options.split(), "--device", "cpu"])
    for part in ("train", "val"):
        (tmp_path / "photos" / part / "n0").rename(tmp_path / "photos" / part / "n2")
    with pytest.raises(SystemExit, match="was trained on other classes"):
        train_vision.main([*options.split(), "--resume"])


@pytest.mark.parametrize(
    ("options", "message"),
    [("--data cifar", "none of digits, cifar10"), ("--train-size 900", "there are only 898")],
)
def test_bad_data_is_named(options, message):
    with pytest.raises(SystemExit, match=message):
        train_vision.main(options.split())
