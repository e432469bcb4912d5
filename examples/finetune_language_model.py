"""Fine-tunes a pretrained language model with ProbDropBlock: plan, attach, probe, and a scheduled loop."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import structdrop as sd

BATCH, LENGTH = 4, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's own reference manual")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()

# The text, cut into samples. The last two batches are held out.
torch.manual_seed(0)
text = options.text.read_text("utf-8-sig") if options.text else "\n".join(dict.fromkeys(topics.values()))
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
samples = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH).to(options.device)
if len(samples) < 3 * BATCH:
    parser.error(f"the text has {len(tokens)} tokens; use one of {3 * BATCH * LENGTH} or more")
training, held_out = samples[: -2 * BATCH], samples[-2 * BATCH :]
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(options.device)


def some_samples() -> torch.Tensor:
    return training[torch.randperm(len(training))[:BATCH]]


def loss_on(batch: torch.Tensor) -> torch.Tensor:
    return model(batch, labels=batch).loss


# 1. See where the layers would go, and put them there.
plan = sd.plan(model, sd.ProbDropBlock(p=0.1))
print(plan)
sd.attach(model, plan)

# 2. Ask which p this model bears, and use no more than that.
probed = some_samples()
report = sd.probe(model, lambda: loss_on(probed))
print(report)
for layer in model.modules():
    if isinstance(layer, sd.Layer):
        layer.p = min(layer.p, report.suggested_p)

# 3. Train, while p ramps up from 0.
with torch.no_grad():
    before = loss_on(held_out).item()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
schedule = sd.LinearSchedule(model, total_steps=options.steps)
model.train()
for _ in trange(options.steps, unit="step"):
    loss_on(some_samples()).backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

model.eval()
with torch.no_grad():
    print(f"The held-out loss went from {before:.3f} to {loss_on(held_out).item():.3f}")
