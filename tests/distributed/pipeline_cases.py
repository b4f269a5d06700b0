"""Two pipeline stages, one on each rank, under DeepSpeed and under torch's own schedules."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from deepseed_callbacks import watch
from tests.distributed.deepspeed_setups import IS_0_16
from tests.distributed.job import WIDTH, Block, with_and_without
from tests.support import gradient_norms

STEPS, MICRO_BATCHES, ROWS, LENGTH, VOCABULARY = 3, 4, 8, 6, 21


class Head(nn.Linear):
    def forward(self, hidden):
        logits = super().forward(hidden)
        return logits.clone() if torch.__version__ < "2.7" else logits  # the last stage of 2.6 cannot return a view


def layers():
    torch.manual_seed(0)
    return [nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), Head(WIDTH, VOCABULARY)]


def batches():
    return list(torch.randint(VOCABULARY, (STEPS, 2, ROWS, LENGTH), generator=torch.Generator().manual_seed(1)))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tied_head(embedding, hidden):
    return hidden @ embedding.weight.T


def one_process(tied=False):
    """The whole model's size, and each step's loss and gradient norms, by the layers' positions."""
    model = nn.Sequential(*layers()[: 3 if tied else 4])
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), {}
    for step, (ids, labels) in enumerate(batches(), 1):
        loss = loss_of(tied_head(model[0], model(ids)) if tied else model(ids), labels)
        loss.backward()
        steps[step] = (loss.item(), list(gradient_norms(model, ["0", "1", "2", "3"]).values()))
        optimizer.step()
        optimizer.zero_grad()
    return sum(parameter.numel() for parameter in model.parameters()), steps


def _deepspeed(tied=False, **config):
    def train(options):
        import deepspeed
        from deepspeed.pipe import PipelineModule, TiedLayerSpec

        deepspeed.init_distributed("gloo")
        parts = layers()
        if tied:
            embedding = parts[0]
            parts[0] = TiedLayerSpec("embed", _Embedding, embedding)
            parts[3] = TiedLayerSpec("embed", _Embedding, embedding, forward_fn=tied_head)
        weight = 1 / MICRO_BATCHES if IS_0_16 else 1  # later versions average the micro-batches' gradients
        module = PipelineModule(
            parts, num_stages=2, loss_fn=lambda *args: loss_of(*args) * weight, partition_method="uniform"
        )
        sizes = {"train_batch_size": ROWS, "gradient_accumulation_steps": MICRO_BATCHES, "gradient_clipping": 0.0}
        sizes["steps_per_print"] = 100  # DeepSpeed 0.16 has no default for it
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=sizes | config)
        monitor = options and watch(engine, **options)
        for ids, labels in batches():
            micro_batches = zip(ids.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True)
            loss = engine.train_batch(micro_batches)
            if monitor:
                monitor.step(loss / weight)
        if monitor:
            monitor.close()
        return module, {}

    return train


class _Embedding(nn.Embedding):
    def __init__(self, source):
        super().__init__(VOCABULARY, WIDTH, _weight=source.weight.detach().clone())


def _torch(schedule_class, placeholder=None, stages_per_rank=1, renumber=False, passes_loss=True):
    def train(options):
        rank, count, whole = dist.get_rank(), 2 * stages_per_rank, nn.Sequential(*layers())
        size = len(whole) // count
        weight = 1 / MICRO_BATCHES if torch.__version__ < "2.7" else 1  # later schedules average the gradients
        parts = {index: whole[index * size : (index + 1) * size] for index in range(rank, count, 2)}
        parts = {index: nn.Sequential(*part) if renumber else part for index, part in parts.items()}
        stages = [pipelining.PipelineStage(part, index, count, torch.device("cpu")) for index, part in parts.items()]
        schedule = schedule_class(
            stages if stages_per_rank > 1 else stages[0], MICRO_BATCHES, loss_fn=lambda *args: loss_of(*args) * weight
        )
        model = (
            nn.ModuleDict({str(index): part for index, part in parts.items()}) if stages_per_rank > 1 else parts[rank]
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        monitor = options and watch(model, optimizer, **options)
        for ids, labels in batches():
            losses = []
            schedule.step(target=labels, losses=losses) if rank else schedule.step(ids)
            optimizer.step()
            optimizer.zero_grad()
            if monitor:
                monitor.step(torch.stack(losses).mean() / weight if losses and passes_loss else placeholder)
        if monitor:
            monitor.close()
        return model, {}

    return train


CASES = {
    name: with_and_without(train)
    for name, train in {
        "gpipe": _torch(pipelining.ScheduleGPipe),
        "1f1b-placeholder": _torch(pipelining.Schedule1F1B, placeholder=torch.tensor(-1.0)),
        "renumbered": _torch(pipelining.ScheduleGPipe, placeholder=float("nan"), renumber=True),
        "interleaved": _torch(pipelining.ScheduleInterleaved1F1B, stages_per_rank=2),
        "zero-bubble": _torch(pipelining.ScheduleInterleavedZeroBubble, stages_per_rank=2),
        "no-loss": _torch(pipelining.ScheduleGPipe, passes_loss=False),
        "deepspeed": _deepspeed(),
        "deepspeed-tied": _deepspeed(tied=True),
        "deepspeed-zero1": _deepspeed(zero_optimization={"stage": 1}, zero_allow_untested_optimizer=True),
    }.items()
}
