"""Both reports answer a person's questions, with the right numbers."""

import json
import math
import os
import re

import pytest
import torch
from helpers import column
from reels import barred, shot, write

from common.checkpointing import list_checkpoints
from trainer.data.footage import Footage
from trainer.errors import RunError
from trainer.files.metrics import write_metrics
from trainer.files.video import write_video
from trainer.model.finding import open_base
from trainer.reports import report
from trainer.reports.data_report import write_data_report
from trainer.reports.html import line_chart
from trainer.reports.report import Pace, write_report


def test_the_best_checkpoint_is_named_and_survives_pruning(train, monkeypatch):
    losses = iter([0.9, 0.5, 0.2, 0.4, 0.3, 0.6])
    monkeypatch.setattr("trainer.run.validation._losses_by_clip", lambda *args: [{"loss": next(losses)}])
    pages, real = [], report.write_report
    monkeypatch.setattr(
        "trainer.run.logs.write_report",
        lambda out, *a: real(out, *a) or pages.append((out / "report.html").read_text()),
    )
    out = train("--max_train_steps 5 --checkpointing_steps 1 --eval_steps 1 --checkpoints_total_limit 1")
    assert [path.name for path in list_checkpoints(out)] == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    assert column(out, "eval_loss")[1] == 0.2 and 'http-equiv="refresh"' in pages[0] and "refresh" not in pages[-1]
    for words in (
        "Step 5 of 5 (100%).</b> The run has finished.",
        "checkpoint-2</b>, with an eval loss of 0.2 against 0.9 before",
        f"sample.py --lora {out}/checkpoint-2 --prompt",
        ">step 0: 0.9<",
    ):
        assert words in pages[-1]


def test_the_time_to_go(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,loss\n500,0.1\n")
    write_report(tmp_path, {"id_token": "<b>"}, Pace(2000, True, 3.0))
    page = (tmp_path / "report.html").read_text()
    assert "Step 500 of 2,000 (25%).</b> The run has about 1 h 15 min to go" in page and "&lt;b&gt;" in page
    assert not re.search("https?:|fetch", page)


@pytest.mark.parametrize(
    ("values", "ticks"),
    [
        ([0.213, 0.587], "0.2 0.3 0.4 0.5 0.6"),
        ([1e-4, 1e-4], "0 5e-05 0.0001 0.00015 0.0002"),
        ([-3, -3], "-6 -4 -2 0"),
    ],
)
def test_axes_have_round_numbers(values, ticks):
    labels = re.findall(r'text-anchor="(\w+)">([^<]*)<', line_chart({"a": list(zip([10, 1900], values))}))
    assert " ".join(text for anchor, text in labels if anchor == "end") == ticks
    assert " ".join(text for anchor, text in labels if anchor == "middle") == "step 0 500 1,000 1,500 2,000"


def test_the_data_report_flags_cuts_bars_and_black_and_gives_each_files_share(train, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.reports.data_report._INSIDE_THE_PAGE", 3)
    size, data = (64, 96), tmp_path / "data"
    write(data / "a-fine.mp4", shot(0, 4.5, size, speed=3))
    write(data / "a-dark.mp4", shot(1, 1.2, size, gain=0.15))
    write(data / "bars.mp4", barred(shot(2, 1.2, (48, 96)), 8, 8, 0, 0))
    write(data / "cut.mp4", shot(3, 0.56, size) + shot(4, 0.6, size))
    write(data / "late.mp4", [0 * frame for frame in shot(5, 0.3, size)] + shot(5, 1, size))
    for _ in range(2):  # its own pictures are not taken for clips
        page = (train(f"--data_root {data} --id_token a --check_data", out=data) / "data_report.html").read_text()
    rows = re.findall(r'>([\w-]+)\.mp4 <span class="soft">.*?<span class="flag">(.*?)</span>', page)
    assert rows == [
        ("bars", "black bars"),
        ("cut", "may have a cut at frame 6"),
        ("late", "3 black frames"),
        ("a-dark", ""),
        ("a-fine", ""),
    ]
    enlarged = re.findall("<template>(.*?)</template>", page)
    assert all("These are 5 of 9 frames" in clip for clip in enlarged)
    assert ["".join(re.findall(r">frame (\d)<", clip)) for clip in enlarged] == ["", "56", "134", "", ""]
    assert "<td>a-fine.mp4</td><td>1</td><td>1.1</td><td>4.5</td><td>25%</td>" in page and "5 usable" in page
    assert [(data / name).is_file() for name in re.findall(r'src="(data_report_files/[^"]*)"', page)] == [True, True]


def test_a_run_that_diverges_says_that_it_failed_and_why(train, tmp_path, monkeypatch):
    monkeypatch.setattr("train_cogvideox_lora.masked_mean", lambda errors, mask: errors.mean() * math.nan)
    with pytest.raises(RunError):
        train("--max_train_steps 9", out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "The run has failed: 5 steps in a row had a non-finite loss" in page
    assert "the same command" not in page


def test_each_row_of_samples_has_its_prompt_and_seed_after_a_resume_with_others(train):
    more = "--num_inference_steps 1 --num_validation_videos 2 --resume_from_checkpoint latest"
    out = train(f"{more} --validation_prompt 'Ein Kätzchen!'")
    train(f"{more} --validation_prompt b --max_train_steps 3", out=out)
    headings = re.findall(r'<h3>(.*?) <span class="soft">(.*?)</span>', (out / "report.html").read_text())
    assert headings == [(prompt, f"seed {seed}") for prompt in ("b", "Ein Kätzchen!") for seed in (0, 1)]


def test_beside_other_runs_each_keeps_its_colour_and_the_settings_that_differ_are_listed(train):
    train("--eval_steps 1"), train("--seed 7")
    others = (train("--eval_steps 1") / "report.html").read_text().partition("Beside other runs")[2]
    legends = re.findall(r'<span style="color:(#\w+)">(out\d)', others)
    assert len(legends) == 6 and len(set(legends)) == len(dict(legends)) == 3
    assert re.findall(r"<tr><td>(\w+)</td>", others.partition("</details>")[0]) == ["seed", "eval_steps"]


def test_the_data_reports_pictures_are_named_by_their_content(train, data, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.reports.data_report._INSIDE_THE_PAGE", 0)
    pictures = {}
    for seed in range(3):
        write(data / f"{seed}.mp4", shot(seed, 1.2, (32, 48)))
    for removed in range(2):
        page = train(f"--data_root {data} --id_token a --check_data", out=tmp_path / "out") / "data_report.html"
        for name in re.findall(r'src="(data_report_files/[^"]*)"', page.read_text()):
            content = (page.parent / name).read_bytes()
            assert pictures.setdefault(name, content) == content
        (data / f"{removed}.mp4").unlink()
    assert len(pictures) == 3


@pytest.mark.parametrize("pace", [Pace(900, True), Pace(900, False), Pace(900, False, error=OSError("no disk"))])
@pytest.mark.parametrize("eval_loss", ["", "0.4"])
def test_a_page_from_before_the_first_checkpoint_blames_no_flag_and_promises_no_resume(pace, eval_loss, tmp_path):
    (tmp_path / "metrics.csv").write_text(f"step,loss,eval_loss\n100,0.1,{eval_loss}\n")
    write_report(tmp_path, {"eval_steps": 100}, pace)
    page = (tmp_path / "report.html").read_text().partition("<script")[0]
    assert "There is no checkpoint yet" in page and "starts again from the first step" in page
    assert "--eval" not in page and "go on" not in page


def test_without_a_best_checkpoint_the_latest_is_sampled_and_a_damaged_one_costs_no_page(train):
    out = train("--checkpointing_steps 1")
    page = (out / "report.html").read_text()
    assert "The latest checkpoint is checkpoint-2" in page and f"--lora {out}/checkpoint-2" in page
    write_report(out, {"eval_steps": 3})
    assert "until one has an eval loss" in (out / "report.html").read_text()
    (out / "checkpoint-2/checkpoint.json").write_text("{")
    write_report(out, {})
    assert "checkpoint-2 cannot be read" in (out / "report.html").read_text()


def evaluated_run(folder, values, saved=(), column="eval_loss"):
    folder.mkdir()
    rows = [{"step": str(step), "loss": "1", "eval_loss": "1", column: str(value)} for step, value in values.items()]
    write_metrics(folder / "metrics.csv", [row | {"eval_clips": "7"} for row in rows])
    (folder / "config.yaml").touch()
    for step in saved:
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/checkpoint.json").touch()
    return folder


def comparison(folder, **settings):
    write_report(folder, settings)
    return (folder / "report.html").read_text().partition("<script")[0]


@pytest.mark.parametrize(("best_by", "column", "sign"), [("loss", "eval_loss", 1), ("psnr:max", "eval_psnr", -1)])
def test_runs_are_compared_by_their_best_checkpoints(best_by, column, sign, tmp_path):
    evaluated_run(tmp_path / "overfits", {1: 5 * sign, 2: 2 * sign, 3: 9 * sign}, [1, 2, 3], column)
    evaluated_run(tmp_path / "cleared", {1: 3 * sign, 2: 6 * sign}, [], column)
    evaluated_run(tmp_path / "unmeasured", {1: ""}, [1], column)
    page = comparison(evaluated_run(tmp_path / "<mine>", {1: 6 * sign, 2: 4 * sign}, [2], column), best_by=best_by)
    assert f">overfits: best {2 * sign} at checkpoint-2<" in page and ">overfits: last 1<" in page
    assert f">&lt;mine&gt;: best {4 * sign} at checkpoint-2<" in page and "<mine>" not in page
    assert f">cleared: best {3 * sign} at step 1, which has no checkpoint<" in page
    assert ">unmeasured: not measured<" in page


def test_a_comparison_says_which_runs_it_has_and_which_it_lacks(tmp_path):
    first = evaluated_run(tmp_path / "first", {1: 1})
    assert "No other run was in the same parent folder when this page was written" in comparison(first)
    for number in range(11):
        os.utime(evaluated_run(tmp_path / f"run{number:02}", {1: 1}) / "metrics.csv", (number, number))
        if number == 0:
            assert f"first with 1 other run in {tmp_path}: run00." in comparison(first)
    page = comparison(first)
    shown = [f"run{number:02}" for number in range(2, 11)]
    assert f"9 other runs in {tmp_path}: {', '.join(shown)}." in page and "2 older runs: run01, run00." in page
    assert re.findall(r">(\w+): best", page) == ["first", *shown] and "when this page was written" in page


def test_the_data_reports_findings_are_grouped_with_counts_and_folded(model, tmp_path):
    warnings = [("<one>.mp4", "are <odd>"), *((f"{number}.mp4", "are too short") for number in range(123))]
    faults = [(f"bad{number}.mp4", f"has {number} frames") for number in range(6)]
    footage = Footage([], [], faults, unused=[("a.doc", "seem to hold captions")], warnings=warnings)
    write_data_report(tmp_path, open_base(str(model())), footage, {}, fps=8, workers=1)
    page = (tmp_path / "data_report.html").read_text()
    groups = re.findall(r'<details id="\w+"><summary>(.*?)</summary>(.*?)</details>', page, re.S)
    assert [(heading, rows.count("<tr><td>")) for heading, rows in groups] == [
        ("Clips that cannot be used (6)", 6),
        ("Clips that are too short (123)", 123),
        ("Clips that are &lt;odd&gt; (1)", 1),
        ("Files that seem to hold captions (1)", 1),
    ]
    assert "0 usable clips, 6 unusable clips and 1 unused file." in page and "<one>" not in page


def test_the_videos_of_scores_stand_apart_from_the_samples_under_their_clips_names(tmp_path):
    tags = {"comment": json.dumps({"clip": "<beach>.mp4", "score": "restored"})}
    videos = {"0-beach-1f2e3d-score0-restored": tags, "1-seed-1f2e3d-score0-truth": {}, "0-score-seed7-rollout": {}}
    for name, tags in videos.items():
        write_video(tmp_path / f"samples/step-000002-{name}.mp4", torch.zeros(1, 3, 32, 48, dtype=torch.uint8), 8, tags)
    write_report(tmp_path, {})
    headings = re.findall(r"<h[23]>(.*?)</h[23]>", (tmp_path / "report.html").read_text())
    assert [re.sub("<.*?>", "", heading) for heading in headings[:-1]] == [
        "Samples",
        "score seed 7, the video named rollout",
        "Videos that the script's score made at each eval",
        "Eval clip &lt;beach&gt;.mp4 the video named restored",
        "Eval clip seed 1f2e3d the video named truth",
    ]


def test_the_model_card_is_in_whole_sentences_after_one_step(train):
    assert (
        "This is a rank-4 LoRA adapter for CogVideoX-5b. Trained with cogtune for 1 step, it has learned from clips "
        "of 9 frames at 8 fps, 48 pixels wide and 32 high."
    ) in (train("--max_train_steps 1") / "README.md").read_text()
