"""The demo's training job: a language model trained on Python's reference manual, which ships with Python."""

from __future__ import annotations

import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from ..frameworks.trainer import DeepSeedCallback
from ..nn import add_attention_gates
from . import CommandError

_SEQUENCE_LENGTH = 64  # tokens per example
_EVAL_EXAMPLES = 32


def _corpus() -> str:
    # Collapse indentation and the ruled lines of tables.
    return re.sub(r"([ *=+-])\1{2,}", r"\1", "\n".join(topics.values()))


def _small_model() -> tuple[Any, list[int]]:
    """A small byte-level Llama with attention gates, and the corpus as token ids."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=6,
        num_attention_heads=4,
        use_cache=False,
    )
    return add_attention_gates(transformers.LlamaForCausalLM(config)), list(_corpus().encode())


def _pretrained_model(name: str) -> tuple[Any, list[int]]:
    """A pretrained causal model, with attention gates if it supports them, and the corpus as token ids."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load {name!r} as a causal language model: {error}") from None
    try:
        add_attention_gates(model)
    except ValueError as error:
        print(f"Training without gates. {error}")
    return model, tokenizer(_corpus(), verbose=False)["input_ids"]


def train(model_name: str | None, steps: int | None, output_dir: Path) -> Path | None:
    """Train, and return the run directory."""
    transformers.set_seed(0)
    small = model_name is None
    model, ids = _small_model() if model_name is None else _pretrained_model(model_name)
    steps = steps or (240 if small else 40)
    rows = torch.tensor(ids[: len(ids) // _SEQUENCE_LENGTH * _SEQUENCE_LENGTH]).view(-1, _SEQUENCE_LENGTH)
    examples = [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]
    arguments = transformers.TrainingArguments(
        output_dir=str(output_dir),
        max_steps=steps,
        per_device_train_batch_size=16 if small else 4,
        learning_rate=3e-3 if small else 2e-4,
        warmup_steps=steps // 10,
        logging_steps=max(steps // 12, 1),
        eval_strategy="steps",
        eval_steps=max(steps // 4, 1),
        save_strategy="no",
        report_to="tensorboard",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    callback = DeepSeedCallback(every=max(steps // 60, 1))  # far more deep steps than by default, to fill the charts
    transformers.Trainer(
        model,
        arguments,
        train_dataset=examples[_EVAL_EXAMPLES:],
        eval_dataset=examples[:_EVAL_EXAMPLES],
        callbacks=[callback],
    ).train()
    return callback.log_dir
