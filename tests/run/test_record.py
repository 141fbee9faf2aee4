"""What is said about a run's weights, its eval losses and its state is true."""

import hashlib
import html
import re
import shlex
import shutil

import pytest
from helpers import column, identical, weights
from reels import shot, write

import export
from common.checkpointing import list_checkpoints
from tools.tiny import make_clips
from trainer.files.metrics import read_metrics
from trainer.files.weights import read_metadata

AGAIN = "--resume_from_checkpoint latest"
ADAPTER = "pytorch_lora_weights.safetensors"


def page(out):
    return html.unescape((out / "report.html").read_text().partition("<script")[0])


def fake_losses(monkeypatch, *values):
    losses = iter(values)
    monkeypatch.setattr("trainer.run.validation._losses_by_clip", lambda *args: [{"loss": next(losses)}])


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_run_that_takes_no_step_changes_nothing(fsdp, train, tmp_path, capsys):
    out = train("--id_token first --use_ema", fsdp=fsdp)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    other = f"--data_root {make_clips(tmp_path / 'other', 2)} --id_token first --learning_rate 0.5 --max_train_steps 1"
    train(f"{other} {AGAIN}", out=out, fsdp=fsdp)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before
    assert capsys.readouterr().out.splitlines()[-1].startswith("this run did not train")


def test_a_run_that_takes_no_step_finishes_a_missing_export_as_it_was_trained(train, tmp_path):
    out = train("--id_token first")
    expected, said = weights(out), [(out / name).read_text() for name in ("README.md", "config.yaml")]
    (out / ADAPTER).unlink(), (out / "README.md").unlink()
    train(f"--id_token first --fps 4 --width 64 --use_ema --lora_formats kohya {AGAIN}", out=out)
    assert identical(weights(out), expected) and not (out / "ema").exists()
    for name in (ADAPTER, "kohya.safetensors"):
        assert read_metadata(out / name).items() >= {"trigger": "first", "fps": "8.0", "shape": "9x32x48"}.items()
    assert [(out / name).read_text() for name in ("README.md", "config.yaml")] == said
    assert "The run has finished" in page(out)


@pytest.mark.parametrize("change", ["footage", "held out", "nothing"])
def test_only_losses_on_the_same_clips_are_compared(change, train, tmp_path, monkeypatch, capsys):
    fake_losses(monkeypatch, 0.9, 0.1, 0.2, 0.5, 0.4, 0.6)
    data = make_clips(tmp_path / "data", 2)
    flags = f"--data_root {data} --eval_steps 1 --checkpointing_steps 1 --checkpoints_total_limit 1"
    out = train(flags)
    more = {"footage": f"--data_root {make_clips(tmp_path / 'more', 3)}", "nothing": "--learning_rate 2e-3"}
    more["held out"] = f"--eval_data_root {tmp_path / 'more'}"
    train(f"{flags} {more[change]} --max_train_steps 5 {AGAIN}", out=out)
    best = 1 if change == "nothing" else 4
    kept = sorted({best, 2, 4, 5})  # with the end of the first schedule, and the last that is known to be good
    assert [path.name for path in list_checkpoints(out)] == [f"checkpoint-{step}" for step in kept]
    assert f"best checkpoint is checkpoint-{best}" in page(out)
    for is_said in ("eval clips have changed" in capsys.readouterr().out, "before training" not in page(out)):
        assert is_said == (change != "nothing")


def test_eval_share_holds_out_whole_files_chosen_by_their_contents(flags, data, tmp_path):
    from trainer.run.dataset import examine_data
    from trainer.settings.read import read_settings

    def sides(count):
        already_written = len(list(data.iterdir()))
        for seed in range(already_written, count):
            write(data / f"{seed}.mp4", shot(seed, 2.4, (32, 48)))
        words = flags(tmp_path / "out", f"--data_root {data} --id_token z --windows 0 --eval_share 0.25")
        footage = examine_data(*read_settings(words, sharded=False))
        names = [{source.clip.name for source in side} for side in (footage.train, footage.eval)]
        assert len(names[0]) + len(names[1]) == count and not names[0] & names[1]
        return names

    assert [len(side) for side in sides(4)] == [3, 1]
    trained, held = sides(30)
    by_content = sorted(data.iterdir(), key=lambda path: hashlib.sha256(path.read_bytes()).digest())
    assert held == {path.name for path in by_content[:7]}


def test_eval_share_is_a_run_on_the_other_files_and_keeps_its_file_on_a_resume(train, data, tmp_path):
    for seed in range(3):
        write(data / f"{seed}.mp4", shot(seed, 1.2, (32, 48)))
    flags = f"--data_root {data} --id_token z --checkpointing_steps 1"
    out = train(f"{flags} --eval_share 0.3")
    held = min(data.iterdir(), key=lambda path: hashlib.sha256(path.read_bytes()).digest())
    (tmp_path / "held").mkdir()
    shutil.move(held, tmp_path / "held")
    apart = train(f"{flags} --eval_data_root {tmp_path}/held")
    assert identical(weights(out), weights(apart)) and column(out, "eval_loss") == column(apart, "eval_loss")

    shutil.move(tmp_path / "held" / held.name, held)
    for seed in range(3, 30):
        write(data / f"{seed}.mp4", shot(seed, 1.2, (32, 48)))
    train(f"{flags} --eval_share 0.03 --max_train_steps 3 {AGAIN}", out=out)
    assert len({row["eval_clips"] for row in read_metrics(out / "metrics.csv")}) == 1


def test_a_file_that_was_trained_on_is_never_held_out(train, data, tmp_path, capsys):
    for seed in range(2):
        write(tmp_path / f"{seed}.mp4", shot(seed, 1.2, (32, 48)))
    low, high = sorted(tmp_path.glob("*.mp4"), key=lambda path: hashlib.sha256(path.read_bytes()).digest())
    flags, caveat = f"--data_root {data} --id_token z --checkpointing_steps 1", "cannot show overfitting"
    shutil.move(low, data)
    out = train(f"{flags} --eval_share 0.5")
    assert caveat in page(out)
    shutil.move(high, data)
    train(f"{flags} --eval_share 0.5 --max_train_steps 3 {AGAIN}", out=out)
    assert f"for the eval loss: {high.name}" in capsys.readouterr().out and caveat not in page(out)

    late = train(flags)
    train(f"{flags} --eval_share 0.5 --max_train_steps 3 {AGAIN}", out=late)
    assert "has trained on every file" in capsys.readouterr().out and caveat in page(late)


def test_a_run_that_ends_before_its_export_has_stopped_and_its_command_exports(train, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("trainer.finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(f"--output_dir '{tmp_path}/my run'")
    text = page(tmp_path / "my run")
    assert "The run has stopped" in text and "finished" not in text
    export.main(shlex.split(re.search("python export.py (.*?)</code>", text)[1]))
    assert identical(weights(tmp_path / "my run-checkpoint-2"), weights(tmp_path / "my run/checkpoint-2"))


def test_earlier_samples_stay_on_the_page_when_the_prompts_change(train):
    out = train("--validation_prompt old:::gone --num_inference_steps 1 --max_train_steps 1")
    train(f"--validation_prompt new:::old --num_inference_steps 1 {AGAIN}", out=out)
    strips = re.findall(r"<h3>(\w+).*?</h3>(.*?)</div>", page(out))
    steps = [(prompt, "".join(re.findall(r">step (\d)<", strip))) for prompt, strip in strips]
    assert steps == [("new", "2"), ("old", "012"), ("gone", "01")]


def test_what_a_reader_must_know_of_the_best_checkpoint(train, clips, tmp_path, monkeypatch):
    fake_losses(monkeypatch, 0.5, 0.5, 0.9, 0.7)
    shutil.copytree(clips / "videos", tmp_path / "depth")
    text = page(train(f"--eval_steps 2 --use_ema --controls {tmp_path}/depth"))
    assert "0.9 against 0.5 before training" in text and "worse than the base" in text
    assert "checkpoint-2 --prompt 'YOUR PROMPT' --control CONTROL.mp4" in text and "(EMA), which have 0.7 there" in text


def test_deliberate_choices_get_no_warning_and_a_resume_counts_the_others(train, data, capsys):
    for seed, seconds in enumerate((1.2, 0.6, 1.2, 1.2)):
        write(data / f"{seed}.mp4", shot(seed, seconds, (32, 48)))
    (data / ".prepared.jsonl").write_text(
        '{"name": "3.mp4", "bytes": 1, "seconds": 1, "signatures": [], "left_out": []}'
    )
    rows = "0.mp4,,a,,good,me\n1.mp4,,b,,,\n2.mp4,,c,0,blurred,"
    (data / "metadata.csv").write_text(f"file_name,start_seconds,caption,repeats,notes,#who\n{rows}")
    out = train(f"--data_root {data}")
    (warning,) = re.findall("warning: .*", capsys.readouterr().err)
    assert "only their first is used: 1.mp4" in warning
    train(f"--data_root {data} --max_train_steps 3 {AGAIN}", out=out)
    printed = capsys.readouterr()
    assert "warning" not in printed.err and "1 warning as before" in printed.out
