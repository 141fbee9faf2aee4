"""Config files as people type them, and what wins when they extend each other."""

import pytest
from helpers import ROOT, weights

from trainer import UserError, parse_flags


@pytest.fixture
def parse(tmp_path):
    def parse(text, more="", name="run.yaml"):
        (tmp_path / name).write_text(text)
        return parse_flags(["--config", tmp_path / name, *more.split()], sharded=False)

    return parse


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/lora-*.yaml")), ids=lambda path: path.stem)
def test_every_example_can_be_extended_to_any_depth(example, parse):
    parse(f"extends: examples/{example.name}\nseed: 3", name="lab.yaml")
    expected = parse_flags(["--config", example, "--seed", "3"], sharded=False)
    assert vars(parse("extends: lab.yaml")) | {"config": None} == vars(expected) | {"config": None}


@pytest.mark.parametrize("other", ["run.yaml", "./b.yaml"])
def test_a_circle_of_configs_is_refused(other, parse, tmp_path):
    (tmp_path / "b.yaml").write_text("extends: run.yaml")
    with pytest.raises(UserError, match="circle"):
        parse(f"extends: {other}")


@pytest.mark.parametrize("nothing", ["null", "", "~", "None", "none"])
def test_nothing_unsets_an_inherited_value(nothing, parse):
    parse("extends: examples/lora-fast.yaml\nid_token: zxq\ndata_root: clips", name="lab.yaml")
    names = ("eval_share", "id_token", "instance_data_root", "optimizer")
    args = parse("extends: lab.yaml\n" + "".join(f"{name}: {nothing}\n" for name in names))
    assert [getattr(args, name) for name in names] == [None, None, None, "adamw"]


def test_none_stays_a_value_where_it_is_a_choice(parse):
    assert parse("recompute: None").recompute == "none"
    assert parse("frame_schedule: none").frame_schedule == ["none"]
    assert parse("extends: examples/lora-fast.yaml\nframe_schedule: None").frame_schedule is None


def test_the_later_of_two_ways_to_say_one_thing_wins(parse):
    args = parse("extends: examples/lora-fast.yaml\neval_data_root: held", "--num_train_epochs 3")
    assert (args.eval_share, args.eval_data_root, args.max_train_steps) == (None, "held", None)


def test_a_config_that_states_the_default_rank_overrules_init_lora(train, flags, tmp_path):
    import train_cogvideox_lora

    first, config = train("--max_train_steps 1"), tmp_path / "run.yaml"
    config.write_text("rank: 128")
    with pytest.raises(UserError, match="rank 4, not 128"):
        train_cogvideox_lora.main(flags(tmp_path / "stated", f"--config {config} --init_lora {first}"))
    train_cogvideox_lora.main(flags(tmp_path / "taken", f"--init_lora {first}"))
    train_cogvideox_lora.main(["--config", tmp_path / "taken/config.yaml", "--output_dir", tmp_path / "repeated"])
    assert {min(weight.shape) for weight in weights(tmp_path / "repeated").values()} == {4}


@pytest.mark.parametrize(
    "text, name, cause",
    [
        (r'data_root: "C:\Users\me\clips"', "run.yaml", "line 1.*backslash"),
        (r'output_dir: "D:\new\train"', "run.yaml", "backslash"),
        (r'  output_dir: "D:\new\train"', "run.yaml", "backslash"),
        (r'output_dir = "D:\new\train"', "run.toml", "backslash"),
        (r'output_dir = "C:\Users"', "run.toml", "backslash"),
        ("seed: 1\nvalidation_prompt: zxq a sign reads: open", "run.yaml", "line 2.*quotes"),
        ("repeats: *.jpg=2", "run.yaml", "quotes"),
        ("id_token: “zxq”", "run.yaml", "curly quotes"),
        ("rank:64", "run.yaml", "space after"),
        ("seed: 1\nrank:64\nfps: 8", "run.yaml", "space after"),
        ("seed: 1\n\trank: 64", "run.yaml", "tab"),
    ],
)
def test_a_mistake_is_named(text, name, cause, parse):
    with pytest.raises(UserError, match=cause):
        parse(text, name=name)


@pytest.mark.parametrize("line", ["rank:\xa064", "rank\xa0: 64", "rank: 64\xa0", "rank: 64\xa0# mine", "rank:\u300064"])
def test_a_no_break_space_around_a_key_is_a_space(line, parse):
    args = parse(f"seed: 1\n{line}\ndata_root: D:\\new\\train\n")
    assert (args.seed, args.rank, args.instance_data_root) == (1, 64, "D:\\new\\train")


def test_a_no_break_space_in_a_list_is_a_space(parse):
    assert parse("target_modules: [to_q,\xa0to_k]").target_modules == ["to_q", "to_k"]
