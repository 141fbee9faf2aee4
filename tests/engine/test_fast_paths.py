"""Whatever a script does to a block, the gradient is that of stock diffusers and peft with that edit, or refused."""

import cProfile
import functools
import json
import pstats
import random
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import embeddings
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from helpers import CPU, adapted, column, error, weights
from torch import nn

from benchmark import random_batch
from common.checkpointing import named_trainable
from tools.tiny import TINY_SHAPE, make_tiny_model
from trainer.engine import recompute
from trainer.engine.precision import place_model
from trainer.engine.recompute import MODES, tune_blocks
from trainer.errors import UserError
from trainer.model import lora
from trainer.model.cogvideox import make_inputs
from trainer.model.finding import open_base


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"num_attention_heads": 2, "max_text_seq_length": 8}
    return open_base(str(make_tiny_model(tmp_path_factory.mktemp("model"), "5b", transformer=sizes)))


@pytest.fixture
def gradient(base):
    """The adapter's gradient: in stock diffusers and peft if `mode` is None, and else in ours.

    `edit(model)` is a context. It begins before the blocks are tuned, or if `late` just before the forward pass.
    """
    inputs, target = make_inputs(base, random_batch(base, TINY_SHAPE), CPU, torch.float32)

    def find(mode, edit=lambda model: nullcontext(), late=False, call=lambda model, inputs: model(**inputs).sample):
        model = adapted(base, stock=mode is None).train()
        with ExitStack() as edits:
            if not late:
                edits.enter_context(edit(model))
            if mode:
                tune_blocks(model, [mode, mode])
            if late:
                edits.enter_context(edit(model))
            torch.manual_seed(0)
            F.mse_loss(call(model, dict(inputs)), target).backward()
        return {name: p.grad for name, p in named_trainable(model).items()}

    return find


def bent(out):
    """A change that is neither linear nor undone by a norm."""
    return tuple(map(bent, out)) if isinstance(out, tuple) else out + 0.5 * out.roll(1, -1).sin()


def on_class(owner, name):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, functools.wraps(real)(lambda *args, **kwargs: bent(real(*args, **kwargs))))


def attention(model):
    return model.transformer_blocks[1].attn1


@contextmanager
def with_dropout(model):
    attention(model).to_v.lora_dropout["default"] = nn.Dropout(0.5)
    yield


EDITS = {
    "the block's class": lambda model: on_class(CogVideoXBlock, "forward"),
    "the processor's class": lambda model: on_class(CogVideoXAttnProcessor2_0, "__call__"),
    "a hook on lora_B": lambda m: attention(m).to_v.lora_B["default"].register_forward_hook(lambda *a: bent(a[2])),
    "lora_dropout": with_dropout,
    "the rotation": lambda model: on_class(embeddings, "apply_rotary_emb"),
    "a function of torch's": lambda model: on_class(F, "gelu"),
    "a helper method": lambda model: mock.patch.object(model.transformer_blocks[1].ff.net[0], "gelu", F.relu6),
    "a library's method": lambda model: mock.patch.object(nn.Dropout, "forward", nn.Tanh.forward),
    "a setting": lambda model: mock.patch.object(attention(model), "is_cross_attention", True),
    "a hook on all": lambda model: nn.modules.module.register_module_forward_hook(
        lambda module, args, out: bent(out) if isinstance(module, nn.Dropout) else None
    ),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_gives_the_stock_gradient_in_every_mode(name, late, gradient):
    expected = gradient(None, EDITS[name])
    assert error(gradient(None), expected) > 1e-3
    for mode in MODES:
        assert error(gradient(mode, EDITS[name], late), expected) < 1e-5, mode


def submodule_edit(path, way):
    def edit(model):
        module = model.transformer_blocks[1].get_submodule(path)
        if way == "hook":
            return module.register_forward_hook(lambda module, args, out: bent(out))
        return on_class(type(module) if way == "class" else module, "forward")

    return edit


@pytest.mark.parametrize("way", ["class", "instance", "hook"])
def test_each_submodule_is_honoured(way, base, gradient):
    chance, plain, block = random.Random(way), gradient(None), adapted(base).transformer_blocks[1]
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterDict
    paths = [path for path, module in block.named_modules() if not isinstance(module, containers)]
    changed = 0
    for path in paths:
        mode, late = chance.choice(MODES), chance.random() < 0.5
        expected = gradient(None, submodule_edit(path, way))
        changed += error(plain, expected) > 1e-3
        assert error(gradient(mode, submodule_edit(path, way), late), expected) < 1e-5, (path, mode, late)
    assert changed == len(paths) > 30


class Gained(CogVideoXAttnProcessor2_0):
    def __init__(self, read):
        self.read = read

    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask=None, image_rotary_emb=None):
        with attn.to_q.register_forward_hook(lambda module, args, out: out + self.read(self)):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


def two_passes(store):
    """Each pass has another tensor, which reaches only attention's inputs."""

    def call(model, inputs):
        processor = Gained(lambda processor: store(processor)["gain"])
        attention(model).set_processor(processor)
        outputs = []
        for gain in (1.0, -2.0):
            store(processor)["gain"] = gain * torch.arange(64).cos()
            outputs.append(model(**inputs).sample)
        return outputs[0] - 0.5 * outputs[1]

    return call


@pytest.mark.parametrize("mode", MODES)
def test_a_tensor_on_a_processor_is_recomputed_as_each_pass_had_it(mode, gradient):
    assert error(gradient(mode, call=two_passes(vars)), gradient(None, call=two_passes(vars))) < 1e-5


@pytest.mark.parametrize("mode", MODES)
def test_state_outside_the_block_is_refused_where_it_is_recomputed(mode, gradient):
    outside = {}
    call = two_passes(lambda processor: outside)
    if mode == "none":
        assert error(gradient(mode, call=call), gradient(None, call=call)) < 1e-5
    else:
        with pytest.raises(UserError, match="another result when it was recomputed"):
            gradient(mode, call=call)


@pytest.mark.parametrize("mode", MODES)
def test_a_change_after_a_fast_pass_does_not_reach_its_recompute(mode, gradient):
    def call(model, inputs):
        prediction = model(**inputs).sample
        attention(model).to_v.scaling["default"] *= 3
        attention(model).to_k.register_forward_hook(lambda module, args, out: bent(out))
        return prediction

    assert error(gradient(mode, call=call), gradient(None)) < 1e-5


def test_rotary_tables_of_ones_own_are_honoured(gradient):
    def call(model, inputs):
        cos, sin = (table.clone() for table in inputs.pop("image_rotary_emb"))
        first = model(**inputs, image_rotary_emb=(cos, sin)).sample.detach()
        sin.neg_()
        second = model(**inputs, image_rotary_emb=(cos, sin)).sample
        return first + second + model(**inputs, image_rotary_emb=(cos, sin.roll(1, -1))).sample

    assert error(gradient("none", call=call), gradient(None, call=call)) < 1e-5


def test_a_patch_that_only_records_still_runs(gradient):
    calls, real = [], CogVideoXBlock.forward

    def recording(*args, **kwargs):
        calls.append(1)
        return real(*args, **kwargs)

    gradient("none", lambda model: mock.patch.object(CogVideoXBlock, "forward", recording))
    assert len(calls) == 2


@contextmanager
def fast_calls():
    with (
        mock.patch.object(lora, "_fast_forward", wraps=lora._fast_forward) as adapter,
        mock.patch.object(recompute, "_unedited_forward", wraps=recompute._unedited_forward) as block,
    ):
        yield adapter, block


@pytest.mark.parametrize("precision", ["native", "fp8", "int8", "nf4"])
def test_an_unedited_model_keeps_its_fast_paths(precision, base):
    model = adapted(base)
    place_model(model, CPU, torch.bfloat16, precision, blocks_to_swap=1)
    tune_blocks(model, ["selective", "none"])
    with fast_calls() as (adapter, block):
        model(**make_inputs(base, random_batch(base, TINY_SHAPE), CPU, torch.bfloat16)[0])
    assert (adapter.call_count, block.call_count) == (8, 2)  # four layers in each of two blocks


@pytest.mark.parametrize("fsdp", [False, True])
def test_the_summary_and_the_flag(fsdp, train, capsys):
    fast = train("--rank 4 --recompute selective --mixed_precision no", fsdp=fsdp)
    said = capsys.readouterr().out
    assert "fast paths all verified" in said and "as written" not in said
    with fast_calls() as (adapter, block):
        plain = train("--rank 4 --recompute selective --no-fast_paths", fsdp=fsdp)
    assert (adapter.call_count, block.call_count) == (0, 0)
    assert error(weights(plain), weights(fast)) < 1e-4
    assert column(plain, "loss") == pytest.approx(column(fast, "loss"), rel=1e-5)


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_blocks_that_run_as_written_are_planned(mode, train):
    def activations(mode):
        out = train(f"--dry_run --no-fast_paths --recompute {mode} --height 128 --width 128")
        return json.loads((out / "plan.json").read_text())["activations_gib"]

    assert 0 < activations(mode) < activations("none")


def test_the_summary_says_which_modules_run_as_written_and_why(train, capsys):
    with on_class(CogVideoXAttnProcessor2_0, "__call__"):
        train()
    said = capsys.readouterr().out
    assert "as written: transformer_blocks.0, transformer_blocks.1 (CogVideoXAttnProcessor2_0.__call__ is" in said


def test_a_processor_from_an_installed_package_runs_as_written(gradient):
    """It starts as the stock one, so only its type shows that it is another."""
    source = """
class Gated(CogVideoXAttnProcessor2_0):
    gain = [1.0]
    def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask=None, image_rotary_emb=None):
        video, text = super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)
        return self.gain[0] * video, text
"""
    package = {"__name__": "package", "CogVideoXAttnProcessor2_0": CogVideoXAttnProcessor2_0}
    exec(compile(source, f"{torch.__path__[0]}/../package.py", "exec"), package)

    def edit(model):
        package["Gated"].gain[0] = 1.0
        return nullcontext(attention(model).set_processor(package["Gated"]()))

    def call(model, inputs):
        package["Gated"].gain[0] = 3.0
        return model(**inputs).sample

    assert error(gradient("none", edit, call=call), gradient(None, edit, call=call)) < 1e-5


def test_a_profiler_stays_on_and_costs_no_fast_path(train, capsys):
    with cProfile.Profile() as profile:
        train()
    assert "fast paths all verified" in capsys.readouterr().out
    assert {"_unedited_forward", "finish"} <= {name for _, _, name in pstats.Stats(profile).stats}
