import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

from deepseed_callbacks import DeepSeedCallback, load_run
from tests.frameworks.test_trainer import ARGUMENTS, logged
from tests.prerequisites import IS_TRANSFORMERS_4, needs_a_fused_head, require_model
from tests.support import EXACT, VOCABULARY, assert_same_weights, llama, row, text

SETTINGS = ARGUMENTS | {"bf16": False, "gradient_accumulation_steps": 2}
LORA = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
PHASES = [f"time/{phase}_ms" for phase in ("data", "forward", "backward", "optimizer", "other")]


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1", eos_token="2")


def _words(count, start):
    return " ".join(str(start + offset) for offset in range(count))


def _sft(callbacks, model=None, lora=LORA, **settings):
    rows = [example["input_ids"][example["attention_mask"] == 1].tolist() for example in text()]
    return trl.SFTTrainer(
        model or llama(),
        trl.SFTConfig(**SETTINGS | settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=_tokenizer(),
        peft_config=lora,
        callbacks=callbacks,
    )


def _dpo(callbacks, lora=None):
    pairs = [
        {"prompt": _words(2 + n % 3, 3), "chosen": " " + _words(1 + n % 4, 10), "rejected": " " + _words(2 + n % 5, 20)}
        for n in range(16)
    ]
    return trl.DPOTrainer(
        llama(),
        None if lora else llama(),
        trl.DPOConfig(**SETTINGS),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=_tokenizer(),
        peft_config=lora,
        callbacks=callbacks,
    )


def _length(completions, **_):
    return [float(len(completion)) for completion in completions]


def _grpo(callbacks, reward=_length, lora=None, **settings):
    prompts = datasets.Dataset.from_dict({"prompt": [_words(2 + n % 3, 3) for n in range(16)]})
    return trl.GRPOTrainer(
        llama(pad_token_id=1, eos_token_id=2),
        reward,
        trl.GRPOConfig(**SETTINGS | {"num_generations": 2, "max_completion_length": 5} | settings),
        train_dataset=prompts,
        eval_dataset=prompts.select(range(2)),
        processing_class=_tokenizer(),
        peft_config=lora,
        callbacks=callbacks,
    )


def _module(model, class_name):
    return next(module for module in model.modules() if type(module).__name__ == class_name)


def _samples(run):
    return (run.scalars["throughput/samples_per_s"] * run.scalars["time/step_ms"] / 1000).dropna().tolist()


@pytest.mark.parametrize(
    "make",
    [
        _sft,
        _dpo,
        lambda callbacks: _dpo(callbacks, LORA),
        _grpo,
        lambda callbacks: _grpo(callbacks, num_iterations=2, lora=LORA, beta=0.1),
    ],
    ids=["sft", "dpo", "dpo-lora", "grpo", "grpo-two-iterations"],
)
def test_counts_equal_what_the_decoder_is_trained_on_and_weights_are_bit_identical(make):
    callback, masks = DeepSeedCallback(**EXACT), []
    trainer = make([callback])

    def count(module, args, kwargs):
        if torch.is_grad_enabled():
            masks.append(kwargs["attention_mask"].clone())

    _module(trainer.model, "LlamaModel").register_forward_pre_hook(count, with_kwargs=True)
    trainer.train()
    run = load_run(callback.log_dir)
    assert len(masks) == 8
    tokens = [int(first.sum() + second.sum()) for first, second in zip(masks[::2], masks[1::2], strict=True)]
    assert run.scalars["progress/tokens"].dropna().tolist() == torch.tensor(tokens).cumsum(0).tolist()
    positions = masks[0].numel() + masks[1].numel()
    assert run.scalars.loc[1, "throughput/padding_fraction"] == pytest.approx(1 - tokens[0] / positions)
    assert _samples(run) == pytest.approx([4] * 4)  # two micro-batches of two texts, pairs or completions
    losses = run.scalars["train/loss"].round(4) if IS_TRANSFORMERS_4 else run.scalars["train/loss"]  # as it logs them
    assert losses.to_dict() == pytest.approx(logged(trainer, "loss"), rel=1e-5, abs=1e-7)
    assert "monitor.step" not in str(run.meta["unavailable"])
    unwatched = make([])
    unwatched.train()
    assert_same_weights(trainer.model, unwatched.model)


def test_the_sft_trainer_with_lora():
    callback = DeepSeedCallback(**EXACT)
    trainer = _sft([callback])
    trainer.train()
    run = load_run(callback.log_dir)
    names = {"train/grad_norm": "grad_norm", "progress/tokens": "num_tokens"}
    for ours, theirs in (names | {"train/mean_token_accuracy": "mean_token_accuracy"}).items():
        assert run.scalars[ours].to_dict() == pytest.approx(logged(trainer, theirs), rel=1e-5)
    assert list(row(run, "grad_norm", 4)) == ["model.layers.0", "model.layers.1"]
    assert {"model.layers.0", "model.layers.1"} <= set(row(run, "backward_ms", 4))


def _delay(module, clock, seconds, when=lambda: True):
    """Make each of the module's forwards take this long, inside the module."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: (clock.sleep(seconds * when()), forward(*args, **kwargs))[1]


@needs_a_fused_head
def test_the_fused_head_and_loss_are_unattributed_time(clock, monkeypatch):
    fused = trl.trainer.utils._ChunkedLogProbFunction
    apply = fused.apply
    monkeypatch.setattr(fused, "apply", lambda *args: (clock.sleep(0.007), apply(*args))[1])
    callback = DeepSeedCallback(**EXACT)
    trainer = _sft([callback], lora=None, gradient_checkpointing=False)
    _delay(trainer.model.model.layers[1], clock, 0.002)
    trainer.train()
    run = load_run(callback.log_dir)
    assert run.scalars.loc[3, ["time/unattributed_ms", "time/forward_ms"]].tolist() == pytest.approx([14, 18])
    assert sum(row(run, "forward_ms", 3).values()) == pytest.approx(4)


@pytest.mark.parametrize("lora", [None, LORA], ids=["own-model", "adapter-off"])
def test_dpos_reference_forward_is_a_phase_and_its_margins_are_recorded(clock, lora):
    callback = DeepSeedCallback(**EXACT)
    trainer = _dpo([callback], lora)
    reference = _module(trainer.ref_model or trainer.model, "LlamaDecoderLayer")
    _delay(reference, clock, 0.01, when=lambda: not torch.is_grad_enabled())
    trainer.train()
    run = load_run(callback.log_dir)
    assert run.scalars.loc[2, [*PHASES, "phase/reference_ms"]].tolist() == pytest.approx([0, 0, 0, 0, 20, 20])
    assert set(row(run, "forward_ms", 2).values()) == {0}
    assert run.scalars["train/rewards/margins"].to_dict() == logged(trainer, "rewards/margins")


@pytest.mark.parametrize("iterations", [1, 2])
def test_a_delay_in_generation_or_scoring_shows_in_that_phase_alone(clock, iterations):
    def slow_reward(completions, **_):
        clock.sleep(0.3)
        return _length(completions)

    callback = DeepSeedCallback(**EXACT)
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
    trainer = _grpo([callback], slow_reward, LORA, num_iterations=iterations, beta=0.1, **evaluation)
    model, calls = trainer.model, []  # the step of each forward in generation, or None in an evaluation
    generate, layer = model.generate, _module(model, "LlamaDecoderLayer")
    generating = []
    _delay(layer, clock, 0.01, when=lambda: bool(generating) and not calls.append(generating[0]))

    def marked_generate(*args, **kwargs):
        generating.append(None if trainer.control.should_evaluate else trainer.state.global_step + 1)
        completions = generate(*args, **kwargs)
        generating.clear()
        return completions

    model.generate = marked_generate
    trainer.train()
    run = load_run(callback.log_dir)
    assert calls.count(1) > 0 and calls.count(None) > 0
    for step in range(1, 5):
        generation, reward = 10 * calls.count(step), 300 * ((step - 1) % iterations == 0)
        scalars = run.scalars.loc[step]
        assert scalars[["phase/generate_ms", "phase/reward_ms"]].tolist() == pytest.approx([generation, reward])
        assert scalars[PHASES].tolist() == pytest.approx([0, 0, 0, 0, generation + reward])
        assert scalars["phase/reference_ms"] == 0 and set(row(run, "forward_ms", step).values()) == {0}
    for name in ("reward", "kl", "entropy"):
        assert run.scalars[f"train/{name}"].dropna().to_dict() == logged(trainer, name)
    assert not [key for key in run.scalars if key.startswith("train/eval")]


@needs_a_fused_head
def test_a_pretrained_models_layers_and_unattributed_time_add_up_at_default_settings():
    require_model("distilbert/distilgpt2")
    callback = DeepSeedCallback(sinks=[])
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    _sft([callback], model, peft.LoraConfig(task_type="CAUSAL_LM"), max_steps=2, learning_rate=1e-4).train()
    run = load_run(callback.log_dir)
    scalars, layers = run.scalars.loc[2], [*row(run, "forward_ms", 2).values(), *row(run, "backward_ms", 2).values()]
    assert sum(layers) + scalars["time/unattributed_ms"] == pytest.approx(
        scalars["time/forward_ms"] + scalars["time/backward_ms"], rel=1e-4
    )
    assert scalars["time/unattributed_ms"] > 0 and "lm_head" not in row(run, "forward_ms", 2)
