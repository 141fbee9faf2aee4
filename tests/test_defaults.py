"""What a run does when no flag says otherwise, and the one recommended command."""

import re
import shlex

import pytest
import torch
from helpers import ROOT, column, weights
from PIL import Image
from reels import shot, shown_times, time_coded, write

import prepare
from trainer import tensor_file
from trainer.data.batches import sources_at
from trainer.data.columns import check_range_columns, row_options
from trainer.data.encoding import source_frames
from trainer.errors import UserError
from trainer.files.text import column_name
from trainer.run.dataset import examine_data
from trainer.settings.asked import parse_flags
from trainer.settings.read import read_settings

TEXT_LENGTH = 32
RECIPE = [
    "rank",
    "target_modules",
    "learning_rate",
    "lr_scheduler",
    "lr_warmup_steps",
    "optimizer",
    "lr_power",
    "eval_share",
]


@pytest.fixture
def footage(flags, data, tmp_path):
    def examine(more=""):
        return examine_data(*read_settings(flags(tmp_path / "out", f"--data_root {data} --id_token z {more}"), False))

    return examine


def photos(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(shot(seed, 0.04, (32, 48))[0]).save(folder / name)


def test_a_short_linear_run_reaches_its_rate_and_its_average_has_learned(train, capsys):
    out = train("--use_ema --lr_scheduler linear --max_train_steps 40")
    assert column(out, "lr")[:6] == pytest.approx([0, 0.25e-3, 0.5e-3, 0.75e-3, 1e-3, 35 / 36 * 1e-3])
    live, averaged = (
        torch.cat([w.flatten() for n, w in weights(f).items() if "lora_B" in n]) for f in (out, out / "ema")
    )
    assert averaged.norm() > 0.7 * live.norm()
    assert "warning" not in capsys.readouterr().err


def test_a_run_that_is_made_longer_keeps_its_warm_up(train):
    out = train("--lr_scheduler linear --max_train_steps 20 --stop_at_step 1")
    train("--lr_scheduler linear --max_train_steps 900 --stop_at_step 3 --resume_from_checkpoint latest", out=out)
    assert column(out, "lr") == pytest.approx([0, 0.5e-3, 1e-3])


@pytest.mark.parametrize(
    "stored, rate, more, frames",
    [(63, 30, "", 17), (57, 30, "", 9), (17, 6, "", 17), (17, 4, "", 25), (63, 30, "--windows 0", 17), (20, 30, "", 1)],
)
def test_a_short_clip_gets_fewer_frames_at_its_true_speed(stored, rate, more, frames, examined, data):
    time_coded(data / "a.mp4", [index / rate for index in range(stored)])
    (source,) = examined(f"--max_num_frames 25 {more}")
    expected = [index / 8 for index in range(frames)]
    assert list(shown_times(source_frames(source))) == pytest.approx(expected, abs=0.51 / rate + 0.01)


@pytest.mark.parametrize("more", ["", "--video_resolution_buckets 25x32x48"])
@pytest.mark.parametrize("others, frames", [([], 25), ([25, 60], 25), ([60], 9), ([25, 60, 70], 9)])
def test_a_file_of_just_the_limit_keeps_its_frames_only_in_a_set_of_such_files(others, frames, more, examined, data):
    for name, count in enumerate([25, *others]):
        time_coded(data / f"{name}.mp4", [index / 20 for index in range(count)])
    shown = shown_times(source_frames(examined(f"--max_num_frames 25 {more}")[0]))
    gap = 1 / 20 if frames == 25 else 1 / 8
    assert shown == pytest.approx([index * gap for index in range(frames)], abs=0.03)


@pytest.mark.parametrize("training_count, frames", [(25, 25), (60, 9)])
def test_held_out_files_of_just_the_limit_follow_the_training_set(training_count, frames, footage, data, tmp_path):
    (tmp_path / "held").mkdir()
    time_coded(data / "a.mp4", [index / 20 for index in range(training_count)])
    time_coded(tmp_path / "held/b.mp4", [index / 21 for index in range(25)])
    assert footage(f"--max_num_frames 25 --eval_data_root {tmp_path}/held").eval[0].shape.frames == frames


def test_a_range_of_just_the_limit_keeps_its_speed(examined, data):
    time_coded(data / "b.mp4", [index / 20 for index in range(60)])
    (data / "metadata.csv").write_text("file_name,start_seconds,end_seconds\nb.mp4,0,1.25\n")
    assert examined("--max_num_frames 25")[0].shape.frames == 9


@pytest.mark.parametrize("more", ["", "--video_resolution_buckets 49x32x48 49x48x32", "--windows 0"])
@pytest.mark.parametrize("seconds, rate, frames", [(2, 24, 17), (2, 30, 17), (5, 25, 41), (6, 24, 49), (2.7, 30, 17)])
def test_a_clip_gets_the_nearest_length_within_a_few_percent_of_its_speed(seconds, rate, frames, more, examined, data):
    time_coded(data / "a.mp4", [index / rate for index in range(round(seconds * rate))])
    (source,) = examined(f"--max_num_frames 49 {more}")
    assert source.shape == (frames, 32, 48)
    assert shown_times(source_frames(source))[-1] == pytest.approx((frames - 1) / 8, rel=0.03)


def test_a_row_with_repeats_is_never_held_out(footage, data):
    photos(data, [f"{index}.png" for index in range(5)])
    (usual,) = footage("--eval_share 0.2").eval
    (other,) = footage(f"--eval_share 0.2 --repeats {usual.clip.name}=10").eval
    assert other.clip.name != usual.clip.name


def test_a_held_out_row_that_gets_repeats_is_trained_on_after_a_resume(footage, train, data, capsys):
    photos(data, [f"{index}.png" for index in range(5)])
    (held,) = footage("--eval_share 0.2").eval
    flags = f"--data_root {data} --id_token z --eval_share 0.2"
    out = train(flags)
    train(f"{flags} --repeats {held.clip.name}=10 --max_train_steps 3 --resume_from_checkpoint latest", out=out)
    assert "5 clips (14 with repeats)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "time, seconds",
    [
        ("0:02", 2),
        ("00:06.0", 6),
        ("1:05,5", 65.5),
        ("0:01:05", 65),
        ("12:00:05 AM", 5),
        ("2.5 s", 2.5),
        ("90:00", 5400),
    ],
)
def test_times_as_players_and_spreadsheets_show_them(time, seconds):
    assert row_options({"start_seconds": time})["start"] == seconds


@pytest.mark.parametrize(
    "header",
    ["start,end", "Start Time,End Time", "from,to", "start (s),stop (s)", "start_frame,x", "start_seconds,end"],
)
def test_a_range_under_other_names_is_refused_by_training_and_by_prepare(header, footage, data):
    write(data / "a.mp4", shot(0, 3, (32, 48)))
    (data / "metadata.csv").write_text(f"file_name,text,{header}\na.mp4,a pan,1,3\n")
    with pytest.raises(UserError, match="rename it to (start|end)_seconds"):
        footage()
    with pytest.raises(UserError, match="rename it to (start|end)_seconds"):
        prepare.main(["--data_root", str(data), "--caption_model", "none"])


def table_row(header, cells):
    return dict(zip(map(column_name, header.split(",")), cells.split(",")))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        *[(name, "8") for name in ("start [s]", "end [s]", "trim_start", "trim_end", "start_ts", "segmentStart")],
        *[("start", time) for time in ("8 sec", "1m05s", "12:00:08 AM", "1e1", "00:00:08;12", "0 days 00:00:08")],
        ("start (mm:ss)", "0:08"),
        ("offset,duration", "8,2"),
        ("start_seconds,duration", "8,2"),
        ("time_range", "0:08-0:10"),
        ("timestamps", "[0 10.5]"),
    ],
)
def test_a_range_is_noticed_however_it_is_spelled(header, cells):
    with pytest.raises(UserError, match="time range.*(start|end)_seconds"):
        check_range_columns([table_row(header, cells)])


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("duration", "8"),
        ("start_date,end", "20240102,2024-01-02"),
        ("source_start,fade_in,offset", "8,1,2"),
        ("start,from,to", "12:00:00 AM,camera 2,"),
        ("start_seconds,duration", "0,8"),
        ("start_seconds,end_seconds,duration,time_range", "8,10,2,8-10"),
        ("segment,timestamp", "3,2024-01-02"),
    ],
)
def test_other_columns_are_not_taken_for_a_range(header, cells):
    check_range_columns([table_row(header, cells)])


@pytest.mark.parametrize("rows", [8, 10, 27])
def test_a_tensor_that_follows_the_frames_needs_one_entry_for_each(rows, examined, data):
    time_coded(data / "a.mp4", [index / 8 for index in range(9)])
    (data / "actions").mkdir()
    torch.save(torch.zeros(rows, 2), data / "actions/a.pt")
    with pytest.raises(UserError, match="each of the clip's frames .9"):
        examined(extras={"actions": tensor_file("actions", follows="frames")})


def test_a_model_with_one_length_does_not_slow_a_short_clip_unasked(train, data):
    write(data / "a.mp4", shot(0, 0.6, (32, 48)))
    with pytest.raises(UserError, match="--keep_whole"):
        train(f"--data_root {data} --id_token z", "5b-I2V")


def test_a_lone_portrait_gets_its_share(examined, data):
    photos(data, [f"{index}.png" for index in range(8)])
    Image.fromarray(shot(9, 0.04, (48, 32))[0]).save(data / "upright.png")
    feed = examined("--auto_buckets --gradient_accumulation_steps 8", encode=True)
    names = [source.clip.name for step in range(90) for source in sources_at(feed, step)]
    assert names.count("upright.png") / len(names) == pytest.approx(1 / 9, abs=0.015)


@pytest.mark.parametrize("count, held", [(2, 1), (0, 0)])
def test_a_long_video_is_not_held_out_from_a_few_photos(count, held, footage, data):
    write(data / "long.mp4", shot(0, 10.3, (32, 48)))
    photos(data, [f"{index}.png" for index in range(count)])
    found = footage("--windows 0 --eval_share 0.1")
    assert len(found.train) == 9 + count - held
    assert found.is_held_out == bool(held)


def test_more_is_never_held_out_than_is_trained_on(footage, data):
    write(data / "long.mp4", shot(0, 6.9, (32, 48)))
    photos(data, [f"{index}.png" for index in range(5)])
    for share in (0.3, 0.4, 0.5):
        found = footage(f"--windows 0 --eval_share {share}")
        assert found.is_held_out and len(found.eval) <= len(found.train)


def test_windows_do_not_multiply_a_clip_that_is_too_short_into_stills(footage, data):
    write(data / "short.mp4", shot(0, 0.6, (32, 48)))
    assert [source.shape.frames for source in footage("--windows 0").train] == [1]


@pytest.mark.parametrize("count, held", [(4, 0), (40, 4), (200, 16)])
def test_about_the_share_is_held_out_and_at_most_16_clips(count, held, footage, data):
    photos(data, [f"{index}.png" for index in range(count)])
    found = footage("--eval_share 0.1")
    assert (len(found.train), len(found.eval) * found.is_held_out) == (count - held, held)


@pytest.mark.parametrize(
    "rows, more",
    [
        ("file_name,text\ntrain/a.png,a\ntest/b.png,b\n", "--data_root '' --dataset_name {data}"),
        ("file_name,text\nv/train/a.png,a\nv/Validation/b.png,b\n", ""),
        ("file_name,text,split\na.png,a,train\nb.png,b,test\n", ""),
        ("file_name,text\na.png,a\nheld/b.png,b\n", "--eval_data_root {data}/held"),
    ],
)
def test_only_the_training_split_is_trained_on(rows, more, footage, data):
    photos(data, re.findall(r"\S+png", rows))
    (data / "metadata.csv").write_text(rows)
    assert [source.clip.path.name for source in footage(more.format(data=data)).train] == ["a.png"]


def test_a_mask_is_no_clip_and_the_trigger_word_comes_once(footage, data):
    photos(data, ["a.png", "a-masklabel.png", "b.png"])
    (data / "a.txt").write_text("z, a dog")
    (data / "b.txt").write_text("zebras")
    assert [source.clip.caption for source in footage().train] == ["z, a dog", "z zebras"]


def test_the_printed_command_the_manual_and_the_examples_share_one_recipe(data, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    write(data / "upright.mp4", shot(0, 7, (96, 64)))
    prepare.main(["--data_root", str(data), "--caption_model", "none"])
    commands = [capsys.readouterr().out.splitlines()[-1]]
    for page in ("README.md", "docs/first-lora.md"):
        commands += re.findall(
            r"^python train_cogvideox_lora.*",
            (ROOT / page).read_text().replace("\\\n", ""),
            re.M,
        )
    commands += [f"python script --config {path}" for path in ROOT.glob("examples/lora-*.yaml")]
    recommended = parse_flags(["--config", "examples/lora-fast.yaml"], False)
    for command in commands:
        args = parse_flags(shlex.split(command)[2:], False)
        assert [getattr(args, name) for name in RECIPE] == [getattr(recommended, name) for name in RECIPE], command
        assert not (args.auto_buckets or args.height or args.width), command


def test_the_command_line_overrules_how_a_config_holds_clips_out(flags, clips, tmp_path):
    def held_out(more):
        args = read_settings(flags(tmp_path, f"--config {ROOT}/examples/lora-fast.yaml {more}"), False)[0]
        return args.eval_share, args.eval_data_root, args.eval_steps

    assert held_out(f"--eval_data_root {clips}") == (None, str(clips), 250)
    assert held_out("--eval_share 0") == (0, None, None)
