"""DeepSpeed ZeRO-2 on two CPU ranks against one process. Needs `pip install deepspeed`; `make test-slow` runs it."""

import importlib.util
import json

import pytest
from helpers import column, error, identical, launch, weights

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="optional")]


def test_zero_2_steps_resumes_and_skips_as_one_process_does(flags, train, tmp_path):
    more = "--rank 4 --max_train_steps 4 --checkpointing_steps 2 --max_grad_norm 0.002 --beta1 0.7 --epsilon 1e-5"
    more += " --use_ema --ema_decay 0.5 --lr_scheduler linear --lr_warmup_steps 0"
    two, resume = f"{more} --gradient_accumulation_steps 2", f"--resume_from_checkpoint {tmp_path}/zero/checkpoint-2"
    config = {"zero_optimization": {"stage": 2}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    (tmp_path / "zero.json").write_text(json.dumps(config))
    jobs = [["lora", flags(tmp_path / name, text)] for name, text in (("zero", two), ("resumed", f"{two} {resume}"))]
    jobs += [
        ["lora", flags(tmp_path / "nan", more), "nan"],
        ["lora", flags(tmp_path / "half", f"{two} --mixed_precision bf16")],
    ]
    env = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(tmp_path / "zero.json")}
    result = launch(2, jobs, tmp_path, **env)
    assert result.returncode == 0, result.stderr[-5000:]

    zero, alone = tmp_path / "zero", train(f"{more} --train_batch_size 4")
    for name in ("loss", "grad_norm", "lr"):
        assert column(zero, name) == pytest.approx(column(alone, name), rel=1e-4)
        assert column(tmp_path / "half", name) == pytest.approx(column(alone, name), rel=0.05)
    assert identical(weights(tmp_path / "resumed"), weights(zero))
    for out in (zero, train(f"{more} --train_batch_size 4 {resume}")):
        assert error(weights(out), weights(alone), weights(alone / "checkpoint-2")) < 1e-2
    assert column(tmp_path / "nan", "skipped") == [0, 1, 0, 0]
