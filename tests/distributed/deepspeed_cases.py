"""Real DeepSpeed on CPU ranks: the engine by itself, and the other entry points with and without it."""

import gc
import os
import sys
from functools import partial
from itertools import chain
from unittest.mock import patch

import deepspeed
import lightning
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from packaging.version import Version
from torch import nn
from transformers import Trainer, TrainingArguments

from deepseed_callbacks import DeepSeedCallback, DeepSeedLightningCallback, watch
from deepseed_callbacks.frameworks.adapter import Adapter
from deepseed_callbacks.torch_utils.devices import Machine
from tests.distributed import job, torch_cases
from tests.distributed.deepspeed_setups import ENGINES, FRAMEWORKS, IS_0_16, MEMORY
from tests.distributed.job import ACCUMULATION, CLIP, LAYERS, MICRO_BATCH, Model, adam, my_batches, with_and_without
from tests.support import FakeClock, norms_by_layer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is built with a compiler
get_accelerator().is_fp16_supported = lambda: True
get_accelerator().supported_dtypes = lambda: [torch.float32, torch.float16, torch.bfloat16]
BUCKET = 500
ACTIVATIONS = (2, 128)  # their shape in the `memory` cases


def config(stage, dtype="fp32", offload=False, zero=None, **more):
    settings = {"stage": stage, "reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": 0, **(zero or {})}
    if offload:
        settings["offload_optimizer"] = {"device": "cpu"}
    if offload and stage == 3:
        settings["offload_param"] = {"device": "cpu"}
    precision = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 6}}
    return {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": settings,
        **({} if dtype == "fp32" else {dtype: precision[dtype]}),
        **more,
    }


def _gathered(engine):
    """DeepSpeed's own gathered gradient, over the scale that the step will divide it by."""
    named = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    if IS_0_16 and isinstance(zero := engine.optimizer, BF16_Optimizer):  # where `safe_get_full_grad` raises
        accumulated = dict(zip(chain(*zero.bf16_groups), chain(*zero.fp32_groups_gradients), strict=True))
        full = [(name, accumulated[p]) for name, p in named]
    else:
        full = [(name, safe_get_full_grad(p) if engine.zero_optimization() else p.grad) for name, p in named]
    scale = 64 if engine.fp16_enabled() else 1
    return {layer: norm / scale for layer, norm in norms_by_layer(full, LAYERS).items()}


def _masters(engine):
    """The fp32 weights: gathered by DeepSpeed, or in ZeRO-0 those that the user's optimizer was given."""
    named = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    if engine.zero_optimization() or isinstance(engine.optimizer, BF16_Optimizer):
        return {name: safe_get_full_fp32_param(p).clone() for name, p in named}
    named.sort(key=lambda pair: pair[0].endswith("bias"))
    flat = torch.cat(
        [p.detach().flatten() for group in engine.optimizer.optimizer.param_groups for p in group["params"]]
    )
    return dict(zip(dict(named), flat.split([p.numel() for _, p in named]), strict=True))


def engine_loop(settings, options, tamper=lambda engine: None, poisoned=()):
    if "managed_gradient_accumulation" in settings and Version(deepspeed.__version__) < Version("0.19.9"):
        pytest.skip("needs managed_gradient_accumulation. Upgrade DeepSpeed.")
    model, gathered, masters = Model(), [], []
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config(**settings))
    tamper(engine)
    monitor = options and watch(engine, **options)
    managed = settings.get("managed_gradient_accumulation", True)
    for index, batch in enumerate(my_batches(), 1):
        loss = engine(**batch)["loss"]
        engine.backward(loss * (float("inf") if (dist.get_rank(), index) in poisoned else 1))
        if settings.get("dtype") and index % ACCUMULATION == 0:
            gathered.append({layer: repr(norm) for layer, norm in _gathered(engine).items()})
            masters.append(_masters(engine))
        if managed or index % ACCUMULATION == 0:
            engine.step()
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    if not masters:
        return model, {"last norm": repr(float(engine.get_global_grad_norm() or 0))}
    weights = norms_by_layer(masters[0].items(), LAYERS)
    changes = norms_by_layer(((name, new - masters[0][name]) for name, new in masters[1].items()), LAYERS)
    return model, {"gathered": gathered, "weights at 1": weights, "changes at 1": changes}


def scale_doubles(options):
    """Plain SGD at a rate of 1 moves the masters by just what the optimizer was given."""
    model = Model()
    settings = config(2, "fp16", gradient_clipping=0, zero_allow_untested_optimizer=True)
    settings["fp16"]["loss_scale_window"] = 1
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    monitor, moved = options and watch(engine, **options), []
    (masters,) = engine.optimizer.single_partition_of_fp32_groups
    for index, batch in enumerate(my_batches(), 1):
        before, loss = masters.detach().clone(), engine(**batch)["loss"]
        engine.backward(loss)
        engine.step()
        if index % ACCUMULATION == 0:
            moved.append((masters - before).double().square().sum().item())
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    return model, {"moved": moved, "scale": engine.optimizer.loss_scale}


def _live_storages():
    """By address: those of every tensor that Python can reach but the activations, and of its gradient."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)]
    tensors = [each for each in tensors if torch._C._has_storage(each)]  # torch 2.6 leaves undefined ones behind
    tensors = [each for each in tensors if each.shape != ACTIVATIONS]
    tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
    return {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}


def memory(settings, name):
    """Gives the bytes of all tensors that were made here and are alive as the last update begins."""

    def count_and_update(*args, **kwargs):
        if engine.global_steps == 1:
            held.append(sum(each.nbytes() for address, each in _live_storages().items() if address not in earlier))
        return update(*args, **kwargs)

    earlier, held = _live_storages(), []  # while they are held, no new tensor can get one of their addresses
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config(**settings)
    )
    with watch(engine, log_dir=name, every=1, strict=True, sinks=[]) as monitor:
        update, engine._take_model_step = engine._take_model_step, count_and_update  # ahead of our copy of the weights
        for _ in range(2 * ACCUMULATION):
            loss = engine(torch.ones(ACTIVATIONS, dtype=model[0].weight.dtype)).float().square().mean()
            engine.backward(loss)
            engine.step()
            monitor.step(loss)
    return held[0]


def another_version(name):
    """The optimizer keeps its gradients under a name that we do not know."""

    def rename(engine):
        class Renamed(type(engine.optimizer)):
            def __getattribute__(self, name):
                if name == "averaged_gradients" and "deepseed_callbacks" in sys._getframe(1).f_code.co_filename:
                    raise AttributeError(name)
                return super().__getattribute__(name)

        engine.optimizer.__class__ = Renamed

    engine_loop({"stage": 2}, {"log_dir": name, "every": 1, "sinks": []}, rename)


def nan_on_rank_1(stage, name):
    def plant(engine):
        poisons = lambda: (dist.get_rank(), engine.global_steps) == (1, 1)  # noqa: E731
        engine.module.blocks[1].up.register_forward_hook(lambda module, args, x: x.log() if poisons() else x)

    engine_loop({"stage": stage}, {"log_dir": name, "every": 50, "sinks": []}, plant)


def slow_buckets(stage, name):
    """Each reduction of a bucket takes a tenth of a second longer."""
    method = "reduce_ipg_grads" if stage < 3 else "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"

    def plant(engine):
        flush = getattr(engine.optimizer, method)
        setattr(engine.optimizer, method, lambda *args, **kwargs: clock.sleep(0.1) or flush(*args, **kwargs))

    clock = FakeClock()
    with patch.object(Adapter, "make_machine", staticmethod(lambda: Machine(clock))):
        engine_loop({"stage": stage}, {"log_dir": name, "every": 1, "strict": True, "sinks": []}, plant)


def _reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def accelerate_loop(stage, options):
    _reset_accelerate()
    PartialState(cpu=True)
    if stage is None:
        unused = DistributedDataParallelKwargs(find_unused_parameters=True)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION, kwargs_handlers=[unused])
    else:
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config(stage)))
    bare = Model()
    model, optimizer = accelerator.prepare(bare, adam(bare))
    monitor = options and watch(model, optimizer, accelerator=accelerator, **options)
    for batch in my_batches():
        with accelerator.accumulate(model):
            loss = model(**batch)["loss"]
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if monitor:
            monitor.step(loss)
    if monitor:
        monitor.close()
    return bare, {}


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or adam(model or self.model)
        return self.optimizer


class Sharded(InOrder):
    """Accelerate will not start FSDP on a CPU, so this wraps the model at the point where it would have."""

    def _wrap_model(self, model, *args, **kwargs):
        wrapped = torch_cases.Fsdp1(model, device_id=torch_cases.CPU, use_orig_params=True)
        self.accelerator.clip_grad_norm_ = lambda parameters, *args: wrapped.clip_grad_norm_(*args)
        return wrapped


def trainer(stage, options):
    _reset_accelerate()
    arguments = TrainingArguments(
        "out",
        max_steps=job.STEPS,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        max_grad_norm=CLIP,
        lr_scheduler_type="constant",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        ddp_find_unused_parameters=True,
        deepspeed=config(stage) if isinstance(stage, int) else None,
    )
    model = Model()
    callbacks = [DeepSeedCallback(**options)] if options else []
    (Sharded if stage == "fsdp" else InOrder)(
        model, arguments, train_dataset=job.examples(), callbacks=callbacks
    ).train()
    return model, {}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Model()

    def training_step(self, batch, index):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return adam(self)


class CpuDeepSpeed(DeepSpeedStrategy):
    """The stock strategy refuses a CPU."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def lightning_fit(stage, options):
    environment = {"cluster_environment": TorchElasticEnvironment(), "process_group_backend": "gloo"}
    if stage is None:
        strategy = DDPStrategy(find_unused_parameters=True, **environment)
    else:
        settings = config(stage)
        del settings["gradient_accumulation_steps"]
        strategy = CpuDeepSpeed(config=settings, **environment)
    module = Lit()
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_steps=job.STEPS,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=CLIP,
        callbacks=[DeepSeedLightningCallback(**options)] if options else [],
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    ).fit(module, (batch for batch in my_batches()))
    return module, {}


DRIVERS = {"accelerate": accelerate_loop, "trainer": trainer, "lightning": lightning_fit}
CASES = {
    "loop-ddp": with_and_without(partial(torch_cases.train, torch_cases.ddp)),
    **{name: with_and_without(partial(engine_loop, settings)) for name, settings in ENGINES.items()},
    "overflow": with_and_without(partial(engine_loop, {"stage": 2, "dtype": "fp16"}, poisoned=[(1, 1)])),
    "scale-doubles": with_and_without(scale_doubles),
    **{name: partial(memory, settings) for name, (settings, _) in MEMORY.items()},
    "trainer-fsdp": with_and_without(partial(trainer, "fsdp")),
    **{f"nan-zero{stage}": partial(nan_on_rank_1, stage) for stage in (2, 3)},
    **{f"slow-buckets{stage}": partial(slow_buckets, stage) for stage in (2, 3)},
    "another-version": another_version,
    **{name: with_and_without(partial(DRIVERS[driver], stage)) for name, (driver, stage) in FRAMEWORKS.items()},
}
