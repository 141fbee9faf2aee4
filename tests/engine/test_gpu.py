"""What only a CUDA device can show. `make test-gpu` runs these."""

import pytest
import torch
from helpers import adapted, column, error, gradients, weights

from benchmark import random_batch
from tools.tiny import TINY_SHAPE, make_tiny_model
from trainer.engine.offload import PinnedSlabs, PinnedTensor, copies_ahead
from trainer.engine.precision import pack_blocks
from trainer.engine.recompute import MODES, tune_blocks
from trainer.model.cogvideox import make_inputs
from trainer.model.finding import open_base
from trainer.model.loading import load_text_encoder, release_memory

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_bf16_modes_with_swapped_weights_give_the_fp32_gradients(mode, compiled, model):
    base = open_base(str(model()))
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base, torch.bfloat16)
    pack_blocks(ours, "native", 1, CUDA)
    tune_blocks(ours, [mode, mode], compiled)
    expected = gradients(base, adapted(base, stock=True), batch)
    for runs_ahead in (False, True):
        with copies_ahead(runs_ahead):
            for _ in range(2):
                assert error(gradients(base, ours.to(CUDA), batch, torch.bfloat16, CUDA), expected) < 0.05
    assert ours.transformer_blocks[0].ff.net[2].packed[0].is_pinned()


def test_a_micro_batch_never_waits_for_the_device(model):
    base = open_base(str(model()))
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base, torch.bfloat16).to(CUDA)
    tune_blocks(ours, ["selective", "none"])
    gradients(base, ours, batch, torch.bfloat16, CUDA)
    torch.cuda.set_sync_debug_mode("error")  # any synchronising call now raises
    try:
        inputs, target = make_inputs(base, batch, CUDA, torch.bfloat16)
        loss = torch.nn.functional.mse_loss(ours(**inputs).sample.float(), target)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("more", "fsdp"),
    [
        *((f"--base_precision {name}", False) for name in ("fp8", "int8", "nf4")),
        ("--mixed_precision fp16", False),
        ("--use_8bit --rank 32", False),
        ("--use_cpu_offload_optimizer --offload_gradients --rank 32", False),
        ("--use_ema", True),
        ("--cpu_offload", True),
    ],
)
def test_a_run_learns_samples_and_resumes(more, fsdp, train):
    more += " --max_train_steps 20 --eval_steps 10 --validation_prompt cat --num_inference_steps 2"
    straight, stopped = train(more, fsdp=fsdp), train(f"{more} --stop_at_step 7", fsdp=fsdp)
    train(f"{more} --resume_from_checkpoint latest", out=stopped, fsdp=fsdp)
    first, last = column(straight, "eval_loss")
    assert last < first and error(weights(stopped), weights(straight)) < 0.02


@pytest.mark.parametrize("more", ["--offload_activations", "--compile --rank 4", "--mixed_precision fp16", "--fsdp"])
def test_the_controlnet_learns_and_samples(more, flags, tmp_path):
    from recipes import controlnet

    more += " --controls videos.txt --max_train_steps 20 --eval_steps 10 --validation_prompt a --num_inference_steps 2"
    controlnet.main(flags(tmp_path, more))
    first, last = column(tmp_path, "eval_loss")
    assert last < first


def test_a_streamed_text_encoder_gives_the_same_text(model):
    base, tokens = open_base(str(model())), torch.arange(20, device=CUDA)[None]
    whole, streamed = (load_text_encoder(base, CUDA, torch.bfloat16, streamed)(tokens)[0] for streamed in (False, True))
    assert torch.equal(whole, streamed)


def test_large_tensors_are_pinned_in_pieces_and_in_slabs():
    tensor = torch.randn(44880, 96, device=CUDA).bfloat16()
    held, slabs = PinnedTensor(tensor), PinnedSlabs()
    assert torch.equal(held.fetch(), tensor) and all(piece.is_pinned() for piece in held.pieces)
    first, second = slabs.pin(tensor), slabs.pin(-tensor)
    assert second.is_pinned() and torch.equal(first, tensor.cpu()) and torch.equal(second, -first)


def test_a_real_lack_of_memory_leads_to_a_leaner_plan(train, tmp_path, capsys):
    deep = make_tiny_model(tmp_path / "deep", "5b", transformer={"num_layers": 24})
    more = f"--pretrained_model_name_or_path {deep} --height 512 --width 768 --train_batch_size 8"
    peak = column(train(more), "peak_memory_gib")[-1]
    release_memory()
    torch.cuda.set_per_process_memory_fraction(0.9 * peak * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert column(train(more), "step") == [1, 2] and "leaner plan" in capsys.readouterr().err
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_reward_rises_with_a_batch_of_two(flags, tmp_path):
    from recipes import reward

    (tmp_path / "prompts.txt").write_text("a cat\na dog\n")
    more = f"--prompt_file {tmp_path}/prompts.txt --rank 4 --train_batch_size 2 --num_inference_steps 2"
    reward.main(flags(tmp_path, f"{more} --max_train_steps 10 --eval_steps 5 --learning_rate 2e-2"))
    first, last = column(tmp_path, "eval_reward")
    assert last > first
