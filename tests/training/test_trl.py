"""TRL's `DPOTrainer` turns every dropout off, so that the policy starts equal to its reference."""

import copy
import math

import pytest

import structdrop as sd
from tests import attach_models as m

pytestmark = pytest.mark.slow

WORDS = ["<unk>", "<pad>", "<eos>", *"abcdefgh"]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


@pytest.mark.parametrize(("scheduled", "disable_dropout"), [(False, True), (True, True), (True, False)])
def test_dpos_loss_is_ln_2_while_the_policy_equals_its_reference(tmp_path, scheduled, disable_dropout):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    from structdrop.callbacks.transformers import LinearScheduleCallback

    model = m.transformer("gpt2", "AutoModelForCausalLM", resid_pdrop=0.1, initializer_range=0.5)
    reference = copy.deepcopy(model)
    sd.attach(model, sd.ProbDropBlock(0.3))
    pairs = [{"prompt": "a b c", "chosen": " d e f g", "rejected": " h g a"}] * 8
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.0, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}
    trainer = trl.DPOTrainer(
        model,
        reference,
        args=trl.DPOConfig(tmp_path, disable_dropout=disable_dropout, **settings),
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer(),
        callbacks=[LinearScheduleCallback(total_steps=2)] * scheduled,
    )
    trainer.train()
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    assert len(losses) == 4
    assert (losses == pytest.approx([math.log(2)] * 4, abs=1e-4)) == disable_dropout
