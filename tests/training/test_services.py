"""Trackers, which write to local files here, and the Hub, which is a server on loopback."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers

import fp8lora
from fp8lora.commands.cli import main
from fp8lora.sft import SFTConfig, SFTTrainer

ROWS = [{"text": f"a b c {n}"} for n in range(4)]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def sft(model_folder, tmp_path):
    def make(*callbacks, config=SFTConfig, **settings):
        options = {"max_steps": 2, "disable_tqdm": True, "use_cpu": True} | settings
        extras = {"peft_config": peft.LoraConfig(), "callbacks": callbacks}
        return SFTTrainer(model_folder, config(tmp_path / "run", **options), ROWS, ROWS, **extras)

    return make


@pytest.fixture
def hub(monkeypatch):
    """As much of the Hub's interface as an upload of small files takes."""
    seen = SimpleNamespace(created=[], commits=[], tokens=set(), refused=(), dropped=())
    seen.may_commit = threading.Event()
    seen.may_commit.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.tokens.add(self.headers["Authorization"])
            if any(word in self.path for word in seen.dropped):
                return
            refuses = any(word.encode() in self.path.encode() + body[:99] for word in seen.refused)
            reply = json.dumps({"error": "no"} if refuses else self.answer(body)).encode()
            self.send_response(400 if refuses else 200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def answer(self, body):
            if "/commit/" in self.path:
                assert seen.may_commit.wait(60)
                header, *files = (json.loads(line)["value"] for line in body.splitlines())
                files = {file["path"]: base64.b64decode(file["content"]) for file in files}
                commit = {"path": self.path, "message": header["summary"], "files": files}
                seen.commits.append(SimpleNamespace(**commit))
                return {"commitUrl": f"{address}/me/run/commit/0", "commitOid": "0"}
            request = json.loads(body)
            if self.path == "/api/repos/create":
                seen.created.append(request)
                return {"url": f"{address}/{request['organization'] or 'me'}/{request['name']}"}
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [file | modes for file in request.get("files", ())]}

        def log_message(self, *unused):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield seen
        seen.may_commit.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def resolve(host, *others, **options):
        if host != "127.0.0.1":
            elsewhere.append(host)
            raise OSError(f"{host} is not this test's server")
        return getaddrinfo(host, *others, **options)

    elsewhere, getaddrinfo = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    yield
    assert not elsewhere


def unpack(commit, folder):
    for name, content in commit.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_only_the_policy_is_pushed_and_it_loads(sft, hub, tmp_path):
    trl = pytest.importorskip("trl")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("private")
    options = {"hub_model_id": "team/model", "hub_private_repo": True, "hub_revision": "next"}
    trainer = sft(config=trl.SFTConfig, push_to_hub=True, hub_token="hunter2", **options)
    trainer.train()

    [created], last = hub.created, hub.commits[-1]
    assert (created["organization"], created["visibility"]) == ("team", "private")
    assert [c.message for c in hub.commits] == ["Training in progress, step 2", "End of training"]
    assert last.path == "/api/models/team/model/commit/next" and hub.tokens == {"Bearer hunter2"}
    kept = {path.name for path in (tmp_path / "run").iterdir()} - {".fp8lora-lock"}
    assert kept - last.files.keys() == {"notes.txt", "metrics.jsonl", "loss.png", "checkpoint-2"}
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in (*written, *last.files.values()))
    ids, pushed = torch.tensor([[5, 6, 7]]), fp8lora.from_adapter(unpack(last, tmp_path / "copy"))
    assert torch.equal(pushed(ids).logits, trainer.model(ids).logits)
    card = huggingface_hub.ModelCard(last.files["README.md"].decode()).data
    assert (card.base_model, card.library_name) == (None, "peft")  # Its base is a local folder.


@pytest.mark.parametrize(("request_", "problem"), [("create", "create"), ("commit", "upload")])
def test_a_broken_connection_is_an_error_that_commands_explain(sft, hub, request_, problem):
    hub.dropped = [request_]
    with pytest.raises(ConnectionError, match=problem):
        sft(push_to_hub=True, hub_strategy="end").train()


@pytest.mark.parametrize(
    ("strategy", "pushes", "folders"),
    [
        ("end", 1, set()),
        ("every_save", 2, set()),
        ("checkpoint", 2, {"last-checkpoint"}),
        ("all_checkpoints", 3, {"checkpoint-1", "checkpoint-2"}),
    ],
)
def test_a_slow_upload_holds_no_step_up(sft, hub, tmp_path, strategy, pushes, folders):
    class Opener(transformers.TrainerCallback):
        def on_train_end(self, *unused, **details):
            hub.may_commit.set()

    hub.may_commit.clear()
    sft(Opener, push_to_hub=True, hub_strategy=strategy, save_steps=1, save_total_limit=1).train()
    assert len(hub.commits) == pushes
    assert {n.split("/")[0] for c in hub.commits for n in c.files if "/" in n} == folders
    if strategy == "checkpoint":  # It was pruned before it had gone up.
        result, start = (tmp_path / "run").rename(tmp_path / "first"), tmp_path / "copy"
        sft().train(unpack(hub.commits[0], start) / "last-checkpoint")
        assert (tmp_path / "run" / WEIGHTS).read_bytes() == (result / WEIGHTS).read_bytes()


def test_nothing_is_pushed_until_it_is_asked_for(sft, hub):
    trainer = sft(hub_model_id="me/model")
    trainer.train()
    trainer.save_model()
    assert not hub.tokens
    upload = trainer.push_to_hub("Mine", blocking=False, token="t", dataset_name="a/b", tags="c")
    assert upload.result().commit_message == "Mine" and hub.tokens == {"Bearer t"}
    card = huggingface_hub.ModelCard(hub.commits[0].files["README.md"].decode()).data
    assert (card.datasets, card.tags) == ("a/b", ["fp8lora", "sft", "c"])
    trainer.args.push_to_hub = True
    trainer.save_model()
    assert hub.commits[1].message == "Model save"


def test_a_hub_that_refuses_costs_no_training(hub, model_folder, tmp_path, capsys, caplog):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    line = ["sft", f"--model={model_folder}", f"--data={tmp_path}/rows.jsonl", "--max-steps=2"]
    line += [f"--output-dir={tmp_path}/run", "--save-steps=1", "--push-to-hub"]
    hub.refused = ["/create"]
    assert main(line) == 1 and not list(tmp_path.glob("run/[!.]*"))
    hub.refused = ["/commit/"]
    assert main(line) == 1 and (tmp_path / "run" / WEIGHTS).exists()
    assert "did not reach the Hub" in caplog.text and "error:" in capsys.readouterr().err
    hub.refused = []
    assert main([*line, "--resume"]) == 0
    assert hub.commits[-1].files[WEIGHTS] == (tmp_path / "run" / WEIGHTS).read_bytes()
    assert not list(tmp_path.glob("run/.fp8lora-partial-*"))


def test_mlflow(sft, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    secrets = {"model_init_kwargs": {"token": "hunter2"}, "hub_token": "hunter2"}
    history = sft(config=trl.SFTConfig, report_to="mlflow", logging_steps=1, **secrets).train()
    mlflow.flush_async_logging()
    run = mlflow.last_active_run()
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert {p.step: p.value for p in points} == {line["step"]: line["loss"] for line in history}
    assert run.data.params["max_steps"] == "2" and "hunter2" not in str(run.data.params)


def test_trackio(sft, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    storage = pytest.importorskip("trackio.sqlite_storage").SQLiteStorage
    history = sft(report_to="trackio", project="mine", run_name="first").train()
    logs = storage.get_logs("mine", "first")
    losses = [line["train/loss"] for line in logs if "train/loss" in line]
    assert losses == [line["loss"] for line in history]
    assert [line["train/global_step"] for line in logs if "eval/loss" in line] == [0, 2]


def test_a_tracker_that_is_not_installed_is_named(sft, monkeypatch):
    module = transformers.integrations.integration_utils
    monkeypatch.setattr(module, "is_trackio_available", lambda: False)
    with pytest.raises(ModuleNotFoundError, match="pip install trackio"):
        sft(report_to="trackio")
