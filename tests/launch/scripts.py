"""Training scripts that do not import DeepSeed. ``python scripts.py NAME ...`` runs each in a folder of that name.

A name that ends in ``+deepseed`` runs the same script with the callback or `watch`, as a user would add it. One that
ends in ``+off`` runs it with DeepSeed disabled.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.1)) for _ in range(3)))
        self.head = nn.Linear(16, 50)

    def forward(self, input_ids, labels):
        logits = self.head(self.blocks(self.embedding(input_ids)))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def _rows():
    rows = torch.randint(50, (32, 9), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row[:-1], "labels": row[1:].masked_fill(row[1:] < 10, -100)} for row in rows]


def _model_optimizer_and_loader():
    torch.manual_seed(0)
    model = Model()
    return model, torch.optim.AdamW(model.parameters(), lr=0.01), DataLoader(_rows(), batch_size=4, shuffle=True)


def trainer(deepseed):
    import transformers

    model, _, _ = _model_optimizer_and_loader()
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=_rows(), eval_dataset=_rows())
    if deepseed:
        trainer.add_callback(deepseed.DeepSeedCallback())
    trainer.evaluate()
    trainer.train()
    return model


def lightning(deepseed, package="lightning"):
    pl = __import__(package)
    model, optimizer, loader = _model_optimizer_and_loader()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer

        def configure_callbacks(self):
            return [deepseed.DeepSeedLightningCallback()] if deepseed and package == "pytorch_lightning" else []

    callbacks = [deepseed.DeepSeedLightningCallback()] if deepseed and package == "lightning" else []
    pl.Trainer(max_epochs=1, accumulate_grad_batches=2, accelerator="cpu", callbacks=callbacks).fit(Module(), loader)
    return model


def pytorch_lightning(deepseed):
    return lightning(deepseed, "pytorch_lightning")


def _accelerator(**arguments):
    from accelerate import Accelerator, DistributedType, PartialState
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    state = PartialState(cpu=True)  # without this, ranks on CPUs do not find each other
    if "fsdp_plugin" in arguments:  # Accelerate shards only among GPUs, though FSDP2 itself works on CPUs
        state.distributed_type = DistributedType.MULTI_GPU
    return Accelerator(**arguments)


def accelerate(deepseed, **plugins):
    accelerator = _accelerator(gradient_accumulation_steps=2, **plugins)
    model, optimizer, loader = _model_optimizer_and_loader()
    teacher = None if plugins else accelerator.prepare(nn.Linear(2, 2))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    monitor = deepseed and deepseed.watch(model, optimizer, accelerator=accelerator)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    if teacher is not None:
        accelerator.free_memory(teacher)
    return model


def accelerate_with_fsdp(deepseed):
    from accelerate import FullyShardedDataParallelPlugin

    from tests.distributed.older_torch import adapt_to_cpu_ranks

    adapt_to_cpu_ranks()
    with mock.patch.dict(os.environ):  # Accelerate sets variables that would reach the later scripts
        return accelerate(deepseed, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))


def accelerate_with_deepspeed(deepseed):
    from accelerate import DeepSpeedPlugin

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    return accelerate(deepseed, deepspeed_plugin=DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=2))


def deepspeed(deepseed):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or DeepSpeed compiles it, which takes a minute
    model, optimizer, loader = _model_optimizer_and_loader()
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(engine.global_rank)
    monitor = deepseed and deepseed.watch(engine)
    for batch in loader:
        loss = engine(**batch)["loss"]
        engine.backward(loss)
        engine.step()
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    return engine


def run(name, folder):
    """Run one script in ``folder``, and save its weights and the state of torch's random numbers there."""
    script, _, variant = name.partition("+")
    before = Path.cwd()
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    os.environ["DEEPSEED_DISABLE"] = str(variant == "off")
    try:
        model = globals()[script](__import__("deepseed_callbacks") if variant == "deepseed" else None)
        weights = [each.to_local() if hasattr(each, "to_local") else each for each in model.state_dict().values()]
        torch.save([*weights, torch.get_rng_state()], f"weights-{os.environ.get('RANK', 0)}.pt")
    finally:
        os.chdir(before)
        del os.environ["DEEPSEED_DISABLE"]
    return model


if __name__ == "__main__":
    models = [run(name, Path(name)) for name in sys.argv[1:] if not name.startswith("--")]
