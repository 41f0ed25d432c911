"""LoRA on SmolLM2-135M-Instruct, beside transformers with PEFT, on one device.

    python benchmarks/language_models.py banking DATA
    python benchmarks/language_models.py speed DATA
    JAX_PLATFORMS=cuda python benchmarks/language_models.py speed DATA    # in mixed bfloat16

DATA holds banking77/ and squad/. `banking` gives exact match before and after, with the same
adapters to start from and the same examples in each step. `speed` gives real tokens a second.
"""

import offline  # noqa: F401

# isort: split
import argparse
import csv
import dataclasses
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import jax
import numpy as np

import tpufit

machine = tpufit.setup()
import peft  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from support.language_models import write_jsonl  # noqa: E402
from support.language_training import padded  # noqa: E402

from tpufit.data.source import BatchLayout  # noqa: E402
from tpufit.features.chats import IGNORED, segments  # noqa: E402
from tpufit.program.plan import Plan  # noqa: E402
from tpufit.program.program import Program  # noqa: E402
from tpufit.program.workload import Workload  # noqa: E402

MODEL, RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
# Of each of the 77 intents.
TRAINED, TESTED = 10, 3
ON_GPU = machine.platform == "gpu"
# A larger batch would give the Trainer more padding, and a smaller one would leave a GPU idle.
ROUNDS, OWN_BATCH, PEER_BATCH = (16, 16, 32) if ON_GPU else (8, 2, 4)
RNG = np.random.default_rng(0)


def chat(*contents):
    roles = ("system", "user", "assistant")[-len(contents) :]
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]}


def queries(file, each):
    with file.open(newline="", encoding="utf-8") as lines:
        rows = sorted(RNG.permutation([*csv.DictReader(lines)]), key=lambda row: row["category"])
    groups = itertools.groupby(rows, lambda row: row["category"])
    chosen = (row for _, group in groups for row in itertools.islice(group, each))
    return [chat("Name the intent.", row["text"].strip(), row["category"]) for row in chosen]


def paragraphs(file, count):
    """A question, answered by the paragraph that it was asked about."""
    found = [p for article in json.loads(file.read_bytes())["data"] for p in article["paragraphs"]]
    return [chat(p["qas"][0]["question"], p["context"]) for p in RNG.permutation(found)[:count]]


def packed(records, work, length):
    source = write_jsonl(work / "chats.jsonl", records)
    return tpufit.pack(source, work / "packed", task="generate", tokenizer=MODEL, length=length)


def base():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def with_lora():
    settings = {"r": RANK, "lora_alpha": 2 * RANK, "target_modules": "all-linear"}
    return peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def exact_match(model, records):
    """By greedy generation, with no list of the intents to choose from."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = sorted((record["messages"] for record in records), key=lambda c: len(c[1]["content"]))
    longest = 1 + max(len(tokenizer.encode(each[-1]["content"])) for each in chats)
    hits = 0
    for start in range(0, len(chats), 48):
        part = chats[start : start + 48]
        prompts = tokenizer.apply_chat_template(
            [each[:-1] for each in part],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            return_dict=True,
        )
        ids = model.eval().generate(**prompts, max_new_tokens=longest, do_sample=False)
        answers = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], True)
        hits += sum(a.strip() == each[-1]["content"] for a, each in zip(answers, part, strict=True))
    return f"{hits / len(chats):.1%} ({hits} of {len(chats)})"


def banking(data, work):
    dataset = packed(queries(data / "banking77/train.csv", TRAINED), work, 128)
    tests = queries(data / "banking77/test.csv", TESTED)
    print("Exact match before:", exact_match(base(), tests), flush=True)
    options = {"epochs": 1, "batch_size": 2, "learning_rate": 1e-3, "fold": "all"}
    job, built = tpufit.recipes.recipe_for(dataset, lora=RANK, **options), []

    def build(context):
        given = job.model(context)
        start = peft.get_peft_model_state_dict(given._net.model)
        built.append(({name: tensor.clone() for name, tensor in start.items()}, given))
        return given

    run = tpufit.fit(dataclasses.replace(job, model=build), work / "run")
    tpufit.export(run, work / "bundle")
    tuned = peft.PeftModel.from_pretrained(base(), work / "bundle/adapter").merge_and_unload()
    print("After, with tpufit:", exact_match(tuned, tests), flush=True)

    (start, given), peer = built.pop(), with_lora().train()
    peft.set_peft_model_state_dict(peer, start)
    (group,) = given._optimizer.param_groups
    trained = [parameter for parameter in peer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, group["initial_lr"], group["betas"], weight_decay=group["weight_decay"]
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, given._scheduler.lr_lambdas[0])
    batches = job.data.shuffled(BatchLayout.whole(job.batch_size), job.seed)
    total = counted = 0
    for batch in itertools.islice(batches, steps := job.data.steps_in_pass(job.batch_size)):
        x = {name: batch.arrays[f"x/{name}"] for name in ("input_ids", "position_ids")}
        inputs = padded(x, batch.arrays["y"])
        (loss := peer(**inputs, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, given._clip_norm)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        tokens = int((inputs["labels"] != IGNORED).sum())
        total, counted = total + tokens * loss.item(), counted + tokens
    print("After, with transformers and PEFT:", exact_match(peer.merge_and_unload(), tests))
    losses = f"{run.history['loss'][-1]:.4f} and {total / counted:.4f}"
    print(f"Their mean losses over the {steps} steps: {losses}")


def examples_in(arrays):
    rows = zip(arrays["x/input_ids"], arrays["x/position_ids"], arrays["y"], strict=True)
    return [example for row in rows for example in segments(*row)]


def tpufit_steps(dataset):
    """The steps that `fit` runs, each yielding its count of real tokens."""
    job = tpufit.recipes.recipe_for(dataset, lora=RANK, batch_size=OWN_BATCH, fold="all")
    workload, model = Workload.with_model(job, machine.precision, pretrained=True)
    program = Program(model, workload, jax.devices(), Plan())
    state, health = program.read_state(), program.health_at(0)
    for step, batch in enumerate(job.data.shuffled(BatchLayout.whole(job.batch_size), job.seed)):
        carried = model.scheduled(state, step, 0, {}), health
        placed = program.placement.put_batch(batch.arrays)
        (state, health), _ = jax.block_until_ready(program.train(carried, placed, job.batch_size))
        yield sum(len(example.ids) for example in examples_in(batch.arrays))


class TakingTurns(transformers.TrainerCallback):
    """After each of the Trainer's steps comes one of tpufit's. Only the steps are timed."""

    def __init__(self, own_steps):
        self.own_steps, self.peer, self.own = own_steps, [], []

    def on_step_begin(self, *_, **__):
        self.started = self.now()

    def on_step_end(self, *_, **__):
        self.peer.append((middle := self.now()) - self.started)
        self.own.append([next(self.own_steps), *self.now() - middle])

    def now(self):
        if ON_GPU:
            torch.cuda.synchronize()
        return np.array([time.perf_counter(), time.process_time()])


def speed(data, work):
    records = queries(data / "banking77/train.csv", 4)
    records += paragraphs(data / "squad/squad-v2.0-dev-half.json", len(records))
    dataset = packed(records, work, 512)
    examples = examples_in(dataset.read(np.arange(len(dataset))))
    lengths = np.array([len(example.ids) for example in examples])
    rows = [
        {"input_ids": ids.tolist(), "labels": np.where(counts, ids, IGNORED).tolist()}
        for ids, counts in examples
    ]
    settings = transformers.TrainingArguments(
        work / "trainer",
        per_device_train_batch_size=PEER_BATCH,
        max_steps=1 + ROUNDS,
        optim="adamw_torch_fused",
        learning_rate=2e-4,
        use_cpu=not ON_GPU,
        bf16=machine.precision != "float32",
        save_strategy="no",
        disable_tqdm=True,
    )
    pad = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(MODEL))
    masks, turns, peer = [], TakingTurns(tpufit_steps(dataset)), with_lora()
    peer.config.use_cache = False
    peer.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs["attention_mask"]), with_kwargs=True
    )
    transformers.Trainer(peer, settings, pad, rows, callbacks=[turns]).train()

    # The first steps compile and warm up.
    real, slots = (sum(map(count, masks[1:])) for count in (torch.sum, torch.numel))
    own_tokens, *own_seconds = np.sum(turns.own[1:], 0)
    own, peers = own_tokens / np.array(own_seconds), int(real) / np.sum(turns.peer[1:], 0)
    drawn = RNG.choice(lengths, (10_000, PEER_BATCH))
    usual = drawn.mean() / drawn.max(1).mean()
    print(
        f"{len(lengths)} examples of {lengths.min()} to {lengths.max()} tokens, mean "
        f"{lengths.mean():.0f}. Real tokens fill {lengths.sum() / len(dataset) / 512:.1%} of "
        f"tpufit's slots, and {real / slots:.1%} of the Trainer's in these steps "
        f"({usual:.1%} in the long run)."
    )
    for clock, ours, theirs in zip(("second", "CPU second"), own, peers, strict=True):
        print(
            f"Real tokens a {clock}: {ours:.0f}, the Trainer {theirs:.0f}: {ours / theirs:.2f}x; "
            f"{ours / theirs * real / slots / usual:.2f}x at its padding of the long run"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["banking", "speed"])
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"banking": banking, "speed": speed}[arguments.case](arguments.data, Path(folder))
