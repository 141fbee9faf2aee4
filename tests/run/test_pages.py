"""Both pages in headless Chromium, as a reader uses them."""

import io
import itertools
import re
import shutil
import time

import numpy as np
import pytest
import torch
from PIL import Image
from reels import barred, shot, write

from trainer.data.footage import Footage
from trainer.files.metrics import read_metrics, write_metrics
from trainer.files.video import write_video
from trainer.model.finding import open_base
from trainer.reports.data_report import write_data_report
from trainer.reports.report import Pace, write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
NARROW = {"width": 375, "height": 700}


@pytest.fixture
def tab():
    errors = []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1200, "height": 700})
        tab.set_default_timeout(20_000)
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
    assert errors == []


def made_up_run(folder, steps, samples=0, seed=0, prompts=1, size=(32, 48)):
    torch.manual_seed(seed)
    rows = [{"step": str(step), "loss": str(torch.rand(()).item() + 99 / (step + 99))} for step in range(1, steps + 1)]
    for row in rows[::5]:
        row |= {"eval_loss": str(1 - int(row["step"]) / (4000 + 999 * seed)), "eval_clips": "7"}
    write_metrics(folder / "metrics.csv", rows)
    (folder / "baseline.json").write_text('{"eval_loss": 1.25, "eval_clips": 7}')
    (folder / "config.yaml").touch()
    for prompt, step in itertools.product(range(prompts), range(samples)):
        path = folder / f"samples/step-{step:06}-{prompt}-cat{prompt}-seed0.mp4"
        write_video(path, torch.randint(255, (9, 3, *size), dtype=torch.uint8), 8)
    settings = {f"flag{index}": index for index in range(60)}
    write_report(folder, settings, Pace(4000, True, 1.0))
    return (folder / "report.html").as_uri()


def shown(chart):
    visible = "all => all.filter(g => getComputedStyle(g).opacity > 0).map(g => g.textContent)"
    (text,) = chart.locator(".hover").evaluate_all(visible)
    step, values = re.fullmatch(r"step ([\d,]+): (.*)", text).groups()
    return int(step.replace(",", "")), [float(value) for value in values.split(", ")]


def test_values_on_hover_and_by_keyboard_are_those_of_the_file(tab, tmp_path):
    made_up_run(tmp_path / "other", 2000, seed=1)
    tab.goto(made_up_run(tmp_path / "run", 2000))
    rows = {int(row["step"]): row for row in read_metrics(tmp_path / "run/metrics.csv")} | {0: {"eval_loss": 1.25}}
    for chart, name, first in zip(tab.locator("svg").all(), ("eval_loss", "loss"), (0, 1)):
        box, seen = chart.bounding_box(), set()
        for share in range(15, 94, 3):
            tab.mouse.move(box["x"] + box["width"] * share / 100, box["y"] + box["height"] / 2)
            step, values = shown(chart)
            assert values == pytest.approx([float(rows[step][name])], rel=1e-5)
            seen.add(step)
        assert len(seen) > 20
        tab.mouse.move(0, 0)
        chart.press("Tab"), chart.press("Home")
        assert shown(chart) == (first, pytest.approx([float(rows[first][name])], rel=1e-5))

    tab.get_by_text("Beside other runs").press("Enter")
    chart = tab.locator("details svg").last
    chart.press("End")
    expected = [float(read_metrics(tmp_path / name / "metrics.csv")[-1]["loss"]) for name in ("run", "other")]
    assert shown(chart) == (2000, pytest.approx(expected, rel=1e-5))


def test_a_refresh_keeps_the_place_and_a_stale_page_says_so(tab, tmp_path):
    tab.clock.install()
    tab.goto(made_up_run(tmp_path / "run", 100, samples=8))
    tab.get_by_role("button", name="Pause").press("Enter")
    for _ in range(2):
        tab.get_by_role("button", name="Value").press("Enter")
    tab.get_by_label("Search").fill("flag1")
    tab.evaluate("scrollTo(0, 450)")

    made_up_run(tmp_path / "run", 200, samples=9)
    with tab.expect_navigation():
        tab.clock.fast_forward(31_000)
    assert "Step 200 of" in tab.inner_text("#state") and "to go" in tab.inner_text("#state")
    assert tab.evaluate("scrollY") == 450 and tab.get_by_role("button", name="Play").is_visible()
    assert tab.locator("tbody td:first-child").all_inner_texts() == [f"flag{n}" for n in (*range(19, 9, -1), 1)]
    assert tab.evaluate("document.activeElement.placeholder") == "Search"
    assert tab.locator("video").last.bounding_box()["x"] < 1000 and not tab.is_visible("#stale")

    tab.clock.set_system_time(time.time() + 3600)
    tab.reload()
    assert "has not been updated" in tab.inner_text("body") and "to go" not in tab.inner_text("body")
    tab.set_viewport_size(NARROW)
    assert tab.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


def test_a_row_of_portrait_samples_stays_in_view_through_reloads(tab, tmp_path):
    tab.goto(made_up_run(tmp_path / "run", 100, samples=2, prompts=4, size=(96, 48)))
    tab.wait_for_function("[...document.querySelectorAll('video')].every(video => video.readyState > 0)")
    row = tab.locator("h3").nth(2)
    row.evaluate("heading => scrollTo(0, heading.offsetTop - 100)")
    before = row.bounding_box()["y"]
    for _ in range(5):
        tab.reload()
        tab.wait_for_function("[...document.querySelectorAll('video')].every(video => video.readyState > 0)")
        assert row.bounding_box()["y"] == pytest.approx(before, abs=1)


def test_the_data_report_filters_by_problem_and_enlarges_a_clip(tab, train, data):
    size = (96, 144)
    clips = {"a": shot(0, 1.2, size), "b": shot(1, 0.6, size) + shot(2, 0.6, size), "c": shot(3, 1.2, size)}
    clips["d"] = barred(shot(4, 1.2, (72, 144)), 12, 12, 0, 0)
    for name, frames in clips.items():
        write(data / f"{name}.mp4", frames), write(data / f"depth/{name}.mp4", [255 - frame for frame in frames])
    (data / "metadata.csv").write_text("file_name,caption\n" + "".join(f"{name}.mp4,a cute cat\n" for name in clips))
    tab.goto((train(f"--data_root {data} --controls depth --check_data") / "data_report.html").as_uri())

    def names():
        return "".join(re.search(r"(\w)\.mp4", cell)[1] for cell in tab.locator("td:has(.clip)").all_inner_texts())

    for expected in ("dbac", "bdac"):
        tab.get_by_role("button", name="Problems").press("Enter")
        assert names() == expected
    for problem, expected in (("black bars", "d"), ("may have a cut", "b")):
        tab.get_by_label("Problem").select_option(problem)
        assert names() == expected
    tab.locator(".clip").press("Enter")
    assert "line 3 of metadata.csv" in tab.inner_text("dialog") and "control" in tab.inner_text("dialog")
    assert "may have a cut at frame" in tab.inner_text("dialog .flag")
    labels = [f"{name} {number}" for name in ("frame", "control video, frame") for number in (1, 3, 5, 7, 9)]
    assert tab.locator("dialog figcaption").all_inner_texts() == [*labels, "frame 5", "frame 6"]
    assert "5 of 9 frames" in tab.inner_text("dialog") and "a cut at frame 6" in tab.inner_text("dialog q")
    sides = tab.locator("dialog .frames").last.locator("img").all()
    for image, frames in zip(sides, (clips["b"][:1], clips["b"][-1:])):
        colour = np.array(Image.open(io.BytesIO(image.screenshot())).convert("RGB")).mean(axis=(0, 1))
        assert colour == pytest.approx(np.mean(frames, axis=(0, 1, 2)), abs=12)
    for box in (image.bounding_box() for image in tab.locator("dialog img").all()):
        assert box["x"] + box["width"] < 1200 and box["width"] / box["height"] == pytest.approx(1.5, abs=0.01)
    tab.keyboard.press("Escape")
    tab.set_viewport_size(NARROW)
    assert tab.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


def test_on_a_phone_each_setting_of_eight_runs_stands_beside_its_runs_name(tab, tmp_path):
    optimizers = ["muon", "adamw", None, "prodigy", "muon", None, "adamw", "muon"]
    for number, optimizer in enumerate(optimizers):
        made_up_run(tmp_path / f"run{number}", 10)
        (tmp_path / f"run{number}/config.yaml").write_text(f"optimizer: {optimizer}" if optimizer else "{}")
    tab.set_viewport_size(NARROW)
    tab.goto(made_up_run(tmp_path / "run0", 10))
    tab.get_by_text("Beside other runs").click()
    as_seen = "cells => cells.map(cell => getComputedStyle(cell, '::before').content + cell.innerText)"
    _, *cells = tab.locator("#others td").evaluate_all(as_seen)
    assert cells == [f'"run{number}: "{optimizer or "not set"}' for number, optimizer in enumerate(optimizers)]
    chart = tab.locator("#others svg").last
    chart.press("End")
    readout, box = chart.locator(".shown text").bounding_box(), chart.bounding_box()
    assert len(shown(chart)[1]) == 8 and readout["x"] + readout["width"] <= box["x"] + box["width"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]


@pytest.mark.parametrize("is_phone", [False, True])
def test_a_stale_page_stays_where_it_is_through_its_reloads(is_phone, tab, tmp_path):
    if is_phone:
        tab.set_viewport_size(NARROW)
    tab.clock.install()
    tab.goto(made_up_run(tmp_path / "run", 100))
    heading = tab.get_by_role("heading", name="Settings")
    heading.evaluate("heading => scrollTo(0, heading.offsetTop - 100)")
    before = heading.bounding_box()["y"]
    for _ in range(5):
        with tab.expect_navigation():
            tab.clock.fast_forward(600_000)
        tab.screenshot()  # a browser may adjust the position when it draws
        assert tab.is_visible("#stale") and heading.bounding_box()["y"] == pytest.approx(before, abs=1)


def test_the_place_the_focus_and_the_search_stay_when_the_page_grows_above_them(tab, tmp_path):
    tab.goto(made_up_run(tmp_path / "run", 100))
    search = tab.get_by_label("Search")
    search.fill("flag")
    search.evaluate("search => scrollTo(0, search.offsetTop - 100)")
    before = search.bounding_box()["y"]
    made_up_run(tmp_path / "other", 10)
    (tmp_path / "other/config.yaml").write_text("seed: 1")
    (tmp_path / "run/config.yaml").write_text("seed: 2")
    made_up_run(tmp_path / "run", 200, samples=1)
    tab.reload()
    assert search.bounding_box()["y"] == pytest.approx(before, abs=1) and search.input_value() == "flag"
    assert search.evaluate("search => search === document.activeElement")


def test_a_click_on_a_curve_chooses_a_step_which_the_arrows_move_and_a_reload_keeps(tab, tmp_path):
    tab.goto(made_up_run(tmp_path / "run", 250))
    chart = tab.get_by_label("Loss", exact=True)
    chart.click()
    clicked, _ = shown(chart)
    assert 50 < clicked < 200
    tab.keyboard.press("ArrowRight")  # with the mouse still on the chart
    chosen = shown(chart)
    assert chosen[0] == clicked + 1

    for steps in (260, 3000, 4000):  # a curve of thousands of steps is thinned
        made_up_run(tmp_path / "run", steps)
        tab.reload()
        assert shown(chart) == chosen
    marker = chart.locator(".shown path").last.bounding_box()["x"]
    tab.keyboard.press("ArrowRight")
    assert chosen[0] < shown(chart)[0] < chosen[0] + 60
    assert 0 < chart.locator(".shown path").last.bounding_box()["x"] - marker < 6

    made_up_run(tmp_path / "run", 20)  # as after a resume from an early checkpoint
    tab.reload()
    assert shown(chart)[0] == 20


def test_the_clips_begin_on_the_first_screen_however_many_warnings_there_are(tab, model, tmp_path):
    reasons = ["are too short for --fps 8", "have no caption", "are exact copies of other clips"]
    warnings = [(f"{number}.mp4", reasons[number % 3]) for number in range(124)]
    write_data_report(tmp_path, open_base(str(model())), Footage([], [], [], warnings=warnings), {}, fps=8, workers=1)
    tab.set_viewport_size(NARROW)
    tab.goto((tmp_path / "data_report.html").as_uri())
    assert tab.get_by_role("heading", name="Clips").bounding_box()["y"] < NARROW["height"]
    tab.get_by_text("Clips that have no caption (41)").click()
    assert tab.locator("td:visible").all_inner_texts() == [f"{number}.mp4" for number in range(1, 124, 3)]
