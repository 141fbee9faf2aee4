"""Hub models, datasets and uploads, through the real client against a stand-in on this machine."""

import base64
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlparse

import diffusers.utils
import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import identical, weights
from PIL import Image

import sample
from trainer.errors import RunError, UserError

COMMIT = "a" * 40
PUBLIC = set()
FAILURES = []  # the status with which weights are refused


class Hub(http.server.BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_GET(self):
        path, repos = unquote(urlparse(self.path).path), self.server.repos
        repo, verb, rest = re.fullmatch(
            r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", path
        ).groups()
        files = repos.get(repo)
        if files is None or (verb == "resolve" and rest not in files):
            return self.reply({}, 404, [("X-Error-Code", "RepoNotFound" if files is None else "EntryNotFound")])
        if verb == "resolve" and rest.endswith(".safetensors") and FAILURES:
            return self.reply({}, FAILURES[0])
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if verb == "resolve":
            return self.reply(files[rest], headers=[("ETag", tags[rest]), ("X-Repo-Commit", COMMIT)])
        if verb == "tree":
            return self.reply([{"type": "file", "path": n, "size": len(c), "oid": tags[n]} for n, c in files.items()])
        self.reply(
            {
                "id": repo,
                "private": repo not in PUBLIC,
                "sha": COMMIT,
                "siblings": [{"rfilename": name} for name in files],
            }
        )

    do_HEAD = do_GET

    def do_POST(self):
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://127.0.0.1:{self.server.server_port}"
        if self.headers["Authorization"] == "Bearer hf_reader":
            exists = self.path.endswith("/create")
            return self.reply({"url": f"{url}/me/mine"} if exists else {"error": "Forbidden"}, 409 if exists else 403)
        if self.headers["Authorization"] != "Bearer hf_secret":
            return self.reply({"error": f"{self.headers['Authorization']} is wrong"}, 401)
        if self.path.endswith("/create"):
            asked = json.loads(body)
            if not (asked.get("private") or asked.get("visibility") == "private"):
                PUBLIC.add(f"me/{asked['name']}")
            self.server.repos.setdefault(repo := f"me/{asked['name']}", {})
            return self.reply({"url": f"{url}/{repo}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if "/commit/" in self.path:
            repo = "/".join(self.path.split("/")[3:5])
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                self.server.repos[repo][file["path"]] = base64.b64decode(file["content"])
            return self.reply({"commitUrl": f"{url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})
        self.reply({})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.repos, url = {}, f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        PUBLIC.clear()
        FAILURES.clear()
        yield server.repos
        server.shutdown()


def contents(folder, prefix=""):
    return {
        prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_model_and_a_dataset_by_name(hub, train, model, clips, tmp_path):
    hub["them/model"], hub["them/clips"] = contents(model()), contents(clips, "small/train/") | {"large/a.mp4": b""}
    names = "--pretrained_model_name_or_path them/model --revision v1 --dataset_name them/clips --data_root ''"
    out = train(f"{names} --dataset_config_name small --cache_dir {tmp_path}/downloads")
    assert identical(weights(out), weights(train()))
    assert (tmp_path / "downloads/models--them--model/refs/v1").exists() and not list(tmp_path.rglob("a.mp4"))
    assert "base_model: them/model" in (out / "README.md").read_text()


def test_a_model_that_diffusers_has_cached_loads_offline(hub, train, model, monkeypatch):
    hub["them/model"] = contents(model()) | {"configuration.json": b"{}"}
    diffusers.CogVideoXPipeline.download("them/model", cache_dir=huggingface_hub.constants.HF_HUB_CACHE)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert identical(weights(train("--pretrained_model_name_or_path them/model")), weights(train()))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_not_blamed_on_the_name(status, hub, train, model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own attempts
    hub["them/model"] = contents(model())
    FAILURES.append(status)
    with pytest.raises(RunError, match=f"status {status}.*arrived whole"):
        train("--pretrained_model_name_or_path them/model")


@pytest.mark.parametrize(("kind", "fsdp"), [("5b", False), ("1.5-5B-I2V", True)])
def test_push_and_the_cards_snippet(kind, fsdp, hub, train, model, tmp_path, monkeypatch, capsys):
    special = "--image_latent_scale 1 --height 48 --width 32" * ("I2V" in kind)
    out = train(
        f"--push_to_hub --hub_model_id me/mine --hub_token hf_secret --learning_rate 1e-2 {special}", kind, fsdp=fsdp
    )
    exported = {"transformer/config.json", "transformer/diffusion_pytorch_model.safetensors"}
    assert set(hub["me/mine"]) == {"README.md", *(exported if fsdp else {"pytorch_lora_weights.safetensors"})}
    assert "hf_secret" not in str(capsys.readouterr()) and b"hf_secret" not in b"".join(contents(out).values())

    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (32, 48), "red").save("image.png")
    videos = []
    monkeypatch.setattr(
        diffusers.utils, "export_to_video", lambda video, *args, **kwargs: videos.append(np.stack(video))
    )
    monkeypatch.setattr(
        "trainer.sampling.sampler.write_video", lambda path, video, *_: videos.append(video.permute(0, 2, 3, 1).numpy())
    )
    snippet = hub["me/mine"]["README.md"].decode().split("```")[1].removeprefix("python")
    snippet = re.sub(r"zai-org/[\w.-]+", str(model(kind)), snippet)
    seeded = snippet.replace(
        "num_frames=", "generator=torch.Generator().manual_seed(0), num_inference_steps=3, num_frames="
    )
    exec(seeded, {"torch": torch})
    tuned = ["--transformer", str(out), "--image", "image.png"] if fsdp else ["--lora", str(out)]
    sample.main(
        [
            "--pretrained_model_name_or_path",
            str(model(kind)),
            "--prompt",
            "your prompt",
            "--num_inference_steps",
            "3",
            *tuned,
        ]
    )
    assert np.abs(videos[0].astype(int) - videos[1]).max() <= 1


def test_a_bad_token_is_refused_before_training_and_not_echoed(hub, train, no_weights):
    with pytest.raises(UserError, match="cannot create") as refusal:
        train("--push_to_hub --hub_token hf_wrong")
    assert "hf_wrong" not in str(refusal.value)


@pytest.mark.parametrize("at_once", [True, False], ids=["with the run", "afterwards"])
def test_an_upload_is_private_and_holds_only_the_runs_files_and_no_local_path(at_once, hub, train, tmp_path):
    out, push = tmp_path / "out", "--push_to_hub --hub_model_id me/mine --hub_token hf_secret"
    more = "--use_ema --validation_prompt a --num_inference_steps 1 --resume_from_checkpoint latest"
    if not at_once:
        train(more, out=out)
    for name in ("samples/client/a.mp4", "samples/mine.mp4", "README.md", *["ema/notes.txt"] * (not at_once)):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("personal")
    train(f"{more} {push}", out=out)
    assert not PUBLIC
    samples = {f"samples/{path.name}" for path in out.glob("samples/step-*")}
    adapters = {"pytorch_lora_weights.safetensors", "ema/pytorch_lora_weights.safetensors"}
    assert set(hub["me/mine"]) == {"README.md", *adapters, *samples}
    for name, content in hub["me/mine"].items():
        assert b"personal" not in content, name
        assert str(tmp_path.parent).encode() not in content, name


def test_a_public_repository_must_be_asked_for(hub, train):
    push = "--push_to_hub --hub_model_id me/mine --hub_token hf_secret"
    train(f"{push} --no-hub_private")
    assert {"me/mine"} == PUBLIC
    with pytest.raises(UserError, match="--no-hub_private"):
        train(push)


def test_a_token_that_may_only_read_is_refused_before_training(hub, train, no_weights):
    hub["me/mine"] = {}
    with pytest.raises(UserError, match="may write"):
        train("--push_to_hub --hub_model_id me/mine --hub_token hf_reader")
