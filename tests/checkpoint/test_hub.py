"""Test downloads against a mock Hub on localhost."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from safetensors.numpy import save
from support.gguf_text import save_gguf
from support.running import error_message, needs_posix, run, run_json

from unembed.checkpoint.hub import _translate_errors
from unembed.errors import UnembedError
from unembed.systems.resources import format_bytes

CONVERTED, WHEN = "e" * 40, "2024-01-01T00:00:00.000Z"


@pytest.fixture
def hub(tiny, tmp_path):
    """Serve a mock Hub. Tests may change its `files` and `commit`, and queue error statuses in `faults`."""
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    files |= {"pytorch_model.bin": b"pickle", "onnx/model.onnx": b"graph", "README.md": b"card"}
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path = unquote(self.path.split("?")[0])
            name = path.split("/resolve/")[-1].partition("/")[2]
            if "/nothing" in path:
                return 404, {"X-Error-Code": "RepoNotFound"}, b""
            if "/v9" in path:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if path.endswith("/discussions"):
                return (
                    200,
                    {},
                    json.dumps({"discussions": server.pulls, "count": len(server.pulls), "start": 0}).encode(),
                )
            if "/commits/" in path:
                about = {"authors": [], "date": WHEN, "title": "", "message": ""}
                return 200, {}, json.dumps([about | {"id": commit} for commit in server.history]).encode()
            commit = CONVERTED if CONVERTED in path else server.commit
            files = server.files | server.converted if CONVERTED in path else server.files
            if path.startswith("/api/models/"):
                if server.faults:
                    return server.faults.pop(), {}, b""
                listing = {"id": "own/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
                return 200, {}, json.dumps(listing).encode()
            if "/gated/" in path:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            if not files.get(name):
                return 404, {}, b""
            return 200, {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": commit}, files[name]

        def do_GET(self):
            requests.append(f"{self.command} {self.path}")
            status, headers, body = self.answer()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.requests, server.files, server.commit, server.faults = requests, files, "c" * 40, []
        server.pulls, server.history, server.converted = [], [CONVERTED, server.commit], {}
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
        server.env |= dict.fromkeys(("HOME", "USERPROFILE", "OLLAMA_MODELS"), str(tmp_path))  # for no other stores
        yield server
        server.shutdown()


def test_only_needed_files_are_fetched_and_only_once(hub, tiny):
    options = ("The cat", "--seed", 1, "-n", 5)
    first = run("generate", *options, "-m", "own/model@v1", env=hub.env)
    fetched = {request.rsplit("/", 1)[1] for request in hub.requests if request.startswith("GET /own")}
    assert fetched == {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    hub.requests.clear()
    again = run("generate", *options, "-m", "own/model@v1", env=hub.env)
    assert (hub.requests, again.err) == ([], "")
    assert first.out == again.out == run("generate", *options, "-m", tiny).out


def test_timeouts_of_years_are_taken_for_none(hub):
    env = hub.env | dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "999999999")
    assert Path(run("unembed", "models", "pull", "own/model", env=env).out.strip(), "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own/nothing", "No model 'own/nothing'"),
        ("nothing", "or one of smollm2"),
        ("own/gated", "hf auth login"),
        ("own/model@v9", "no revision"),
        ("./nope", "No model"),
    ],
)
def test_an_unavailable_model_is_reported(hub, name, message):
    assert message in error_message("generate", "hi", "-m", name, env=hub.env)


def test_a_pull_that_is_cut_short_leaves_the_old_snapshot_running(hub):
    old = run("unembed", "models", "pull", "own/model", env=hub.env).out
    hub.commit, weights, hub.files["model.safetensors"] = "d" * 40, hub.files["model.safetensors"], None
    run("unembed", "models", "pull", "own/model", env=hub.env, status=2)
    assert run_json("unembed", "models", "show", "own/model", env=hub.env)["path"] == old.strip()
    hub.files["model.safetensors"] = weights
    run("unembed", "models", "pull", "own/model", env=hub.env)
    assert run_json("unembed", "models", "show", "own/model", env=hub.env)["path"].endswith(hub.commit)


def test_settings_that_another_tool_left_out_are_fetched_once(hub):
    hub.files["chat_template.jinja"] = b"<{{ messages[0].content }}>"
    hub.files["generation_config.json"] = b'{"max_new_tokens": 2}'
    snapshot = Path(run("unembed", "models", "pull", "own/model", env=hub.env).out.strip())
    options = ("generate", "hi", "-m", "own/model", "--chat", "--seed", 1)
    for name in ("chat_template.jinja", "generation_config.json"):
        (snapshot / name).unlink()
        result = run_json(*options, env=hub.env)
        assert (result["prompt"], len(result["tokens"])) == ("<hi>", 2)
    hub.requests.clear()
    run(*options, env=hub.env)
    assert hub.requests == []


def test_a_model_runs_when_the_hub_cannot_be_asked_for_what_may_be_left_out(hub):
    snapshot = Path(run("unembed", "models", "pull", "own/model", env=hub.env).out.strip())
    shutil.rmtree(snapshot.parents[1] / ".no_exist")
    hub.faults = [403]
    assert "can't be asked" in run("generate", "hi", "-n", 1, "-m", "own/model", env=hub.env).err


@pytest.mark.parametrize(("status", "cause"), [(429, "limiting requests"), (500, "is failing (HTTP 500)")])
def test_a_transient_error_is_retried_and_a_persistent_one_reported(hub, status, cause):
    hub.faults = [status] * 5
    assert cause in error_message("unembed", "models", "pull", "own/model", env=hub.env, status=1)
    assert hub.faults == [status]
    run("unembed", "models", "pull", "own/model", env=hub.env)


def test_ids_with_no_owner(hub, tmp_path):
    assert run_json("generate", "hi", "-n", 1, "-m", "gpt2-medium", env=hub.env)["model"] == "gpt2-medium"
    (tmp_path / "hub/models--gpt2-medium").rename(tmp_path / "hub/models--gpt2")
    hub.requests.clear()
    assert run_json("unembed", "models", "show", "gpt2", env=hub.env)["family"] == "llama"
    assert run_json("unembed", "models", env=hub.env)[0]["name"] == "gpt2"
    assert hub.requests == []


def test_offline_mode_makes_no_request(hub):
    assert "HF_HUB_OFFLINE" in error_message("generate", "hi", env=hub.env | {"HF_HUB_OFFLINE": "1"}, status=1)
    assert hub.requests == []


def test_no_network(hub):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # The test holds this port, and nothing listens on it.
        env = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "Check the network" in error_message("generate", "hi", env=env, status=1)


def test_pull_list_show_and_clear(hub, fresh_cache, tmp_path):
    here = {"env": hub.env, "cwd": tmp_path}
    weights = (
        tmp_path
        / run("unembed", "models", "pull", "own/model", "--checkpoints", **here).out.strip()
        / "model.safetensors"
    )
    before = weights.read_bytes()
    assert "exists already" in error_message("unembed", "models", "pull", "own/model", "--checkpoints", **here)
    run("unembed", "models", "pull", "own/other", **here)
    run("generate", "hi", "-n", 1, "-m", "model", **here)

    listed = run_json("unembed", "models", "list", **here)
    assert [(m["name"], m["bytes"], m["prepared_bytes"] > 0) for m in listed] == [
        ("checkpoints/model", len(before), True),
        ("own/other", len(before), False),
    ]
    assert "own/other" in run("unembed", "models", **here).out
    assert "saves 23,832 parameters" in run("unembed", "models", "show", "model", **here).out

    (fresh_cache / "notes.txt").write_text("mine")
    run("unembed", "models", "clear", "model", **here)
    assert not any(m["prepared_bytes"] for m in run_json("unembed", "models", "list", **here))
    run("unembed", "models", "clear", **here)
    assert [path.name for path in fresh_cache.iterdir() if path.stat().st_size] == ["notes.txt"]
    assert weights.read_bytes() == before


def test_models_that_cannot_run_are_listed_with_the_reason_and_counted(hub, fresh_cache, tmp_path):
    here = {"env": hub.env, "cwd": tmp_path}
    run("unembed", "models", "pull", "own/model", **here)
    encoder = Path(run("unembed", "models", "pull", "own/encoder", **here).out.strip())
    (encoder / "config.json").unlink()
    (encoder / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "checkpoints/pickled").mkdir(parents=True)
    (tmp_path / "checkpoints/pickled/pytorch_model.bin").write_bytes(bytes(5000))

    listed = {model["name"]: model for model in run_json("unembed", "models", "list", **here)}
    assert [name for name, model in listed.items() if model["runnable"]] == ["own/model"]
    assert "an encoder" in listed["own/encoder"]["problem"]
    assert "an encoder" in error_message("unembed", "models", "show", "own/encoder", **here)
    assert listed["checkpoints/pickled"]["disk_bytes"] == 5000
    assert listed["own/model"]["bytes"] < listed["own/model"]["disk_bytes"] < 2 * listed["own/model"]["bytes"]
    shown = run("unembed", "models", **here).out
    assert f"{format_bytes(sum(model['disk_bytes'] for model in listed.values()))} in 3 models" in shown


def test_rm_deletes_one_download_and_its_prepared_copy_and_nothing_else(hub, fresh_cache, tmp_path):
    here = {"env": hub.env, "cwd": tmp_path}
    mine = tmp_path / run("unembed", "models", "pull", "own/mine", "--checkpoints", **here).out.strip()
    for name in ("own/model", "own/twin"):  # which have the same commit
        run("generate", "hi", "-n", 1, "-m", name, **here)
    before = run_json("unembed", "models", "list", **here)

    assert "--yes" in error_message("unembed", "models", "rm", "own/twin", stdin="y\n", **here)
    for name in ("mine", "checkpoints/mine", mine, "..", ""):
        assert "your own" in error_message("unembed", "models", "rm", name, "--yes", **here)
    for name in ("own/twin@main", "own/*", "own/twin/../model"):
        assert "not among" in error_message("unembed", "models", "rm", name, "--yes", **here)
    assert run_json("unembed", "models", "list", **here) == before

    assert "freed" in run("unembed", "models", "rm", "own/twin", "--yes", **here).err
    assert run_json("unembed", "models", "list", **here) == [model for model in before if model["name"] != "own/twin"]
    assert len(list(fresh_cache.glob("model-" + "?" * 16))) == 1


@needs_posix
def test_rm_asks_first_in_a_terminal_and_completion_offers_downloads(hub, fresh_cache):
    from support.terminal import Terminal

    folder = Path(run("unembed", "models", "pull", "own/model", env=hub.env).out.strip())
    for words in ("unembed models rm ow", "unembed generate -m ow"):
        asking = {"_UNEMBED_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "3"}
        assert run("unembed", env=hub.env | asking).out.split() == ["own/model"]
    for answer, status in (("\n", 1), ("y\n", 0)):
        assert folder.exists()
        with Terminal("unembed", "models", "rm", "own/model", env=hub.env) as terminal:
            terminal.wait_for("[y/N]")
            terminal.press(answer)
            assert terminal.finish() == status
    assert not folder.exists()


def test_show_counts_a_real_model(smollm):
    shown = run_json("unembed", "models", "show", "smollm2")
    assert (shown["parameters"], shown["tied"], shown["dtype"]) == (134_515_008, True, "bfloat16")


@pytest.mark.parametrize("fault", [None, "stranger", "outdated", "none"])
def test_a_repository_of_pickles_uses_the_hubs_own_conversion(hub, tiny, fault):
    hub.converted = {"model.safetensors": hub.files.pop("model.safetensors")}
    request = {"num": 3, "title": "Adding `safetensors` variant of this model", "status": "open", "isPullRequest": True}
    request |= {"author": {"name": "someone" if fault == "stranger" else "SFconvertbot"}, "createdAt": WHEN}
    hub.pulls = [] if fault == "none" else [request | {"repo": {"name": "own/model", "type": "model"}}]
    if fault == "outdated":
        hub.history[1] = "b" * 40
    options = ("generate", "The cat", "--seed", 1, "-n", 5, "-m")
    if fault:
        assert "pickle" in error_message(*options, "own/model", env=hub.env)
        return
    first = run(*options, "own/model", env=hub.env)
    assert "own conversion" in first.err
    assert not any("pytorch_model" in request for request in hub.requests)
    hub.requests.clear()
    assert first.out == run(*options, "own/model", env=hub.env).out == run(*options, tiny).out
    assert hub.requests == []


def test_tokenizing_fetches_no_weights_and_a_later_run_does(hub):
    run("unembed", "tokenize", "The cat", "-m", "own/model", env=hub.env)
    assert not any("safetensors" in request for request in hub.requests)
    run("generate", "The cat", "-n", 1, "-m", "own/model", env=hub.env)


def test_an_adapter_comes_from_the_hub(hub, tiny):
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_{}.weight".format
    weights = save({name("A"): np.ones((8, 72), np.float32), name("B"): np.ones((83, 8), np.float32)})
    config = json.dumps({"base_model_name_or_path": str(tiny)}).encode()
    hub.files.clear()
    hub.files |= {"adapter_config.json": config, "adapter_model.safetensors": weights, "training_args.bin": b"pickle"}
    assert run_json("unembed", "score", "hi", "-m", "own/lora", env=hub.env)["model"] == f"{tiny} + own/lora"
    hub.requests.clear()
    run("unembed", "score", "hi", "-m", tiny, "--adapter", "own/lora", env=hub.env)
    assert hub.requests == []


def test_an_error_without_a_message_is_named_by_its_type():
    with pytest.raises(UnembedError, match=r"\(TimeoutError\)"), _translate_errors("owner/name", "main"):
        raise TimeoutError


@pytest.fixture
def gguf_hub(hub, tmp_path):
    """Serve a repository that has GGUF files, of which one is split, and only a config.json of the usual ones."""
    folder = tmp_path / "repository"
    for seed, name in enumerate(("m-Q4_K_M", "m-Q8_0", "F16/m-F16")):
        save_gguf(folder / f"{name}.gguf", seed=seed, tensors_in_a_part=6 * ("/" in name))
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.gguf")}
    hub.files |= {"config.json": b"{}", "mmproj-F16.gguf": b"a projector"}
    return hub


def fetched_for(hub, name, **changes):
    """Tokenize with a model, and return the files that were fetched, or None if no request was made at all."""
    hub.requests.clear()
    run("unembed", "tokenize", "The cat", "-m", name, env=hub.env | changes)
    files = {unquote(request).split(hub.commit + "/")[1] for request in hub.requests if request.startswith("GET /own")}
    return sorted(files) if hub.requests else None


def test_a_tag_fetches_only_its_gguf_file_and_only_once(gguf_hub):
    assert fetched_for(gguf_hub, "own/model:f16") == [f"F16/m-F16-0000{part}-of-00002.gguf" for part in (1, 2)]
    gguf_hub.commit = "d" * 40
    assert fetched_for(gguf_hub, "own/model") == ["m-Q4_K_M.gguf"]
    for name in ("hf.co/own/model:F16", "own/model", "own/model:Q4_K_M"):
        assert fetched_for(gguf_hub, name) is None
    code = "import sys, unembed; unembed.tokenize('a', 'own/model:F16'); print(*sys.modules)"
    assert "huggingface_hub.hf_api" not in run("python", "-c", code, env=gguf_hub.env).out.split()
    assert "tags are F16, Q4_K_M, Q8_0" in error_message("generate", "hi", "-m", "own/model:Q2_K", env=gguf_hub.env)


def test_an_unknown_architecture_is_rejected_before_it_is_downloaded(gguf_hub, tmp_path):
    gguf_hub.files["m-Q8_0.gguf"] = gguf_hub.files["m-Q8_0.gguf"].replace(b"llama", b"mamba")
    assert "architecture 'mamba'" in error_message("unembed", "models", "pull", "own/model:Q8_0", env=gguf_hub.env)
    assert not list(tmp_path.glob("hub/models--*/blobs/*"))


def test_safetensors_stay_the_default_beside_gguf_files(hub, fresh_cache, tmp_path):
    hub.files["m-Q8_0.gguf"] = save_gguf(tmp_path / "m.gguf").read_bytes()
    assert fetched_for(hub, "own/model:Q8_0") == ["m-Q8_0.gguf"]
    assert "tokenizer.json" in fetched_for(hub, "own/model")
    run("unembed", "models", "pull", "own/model", env=hub.env)
    assert [model["name"] for model in run_json("unembed", "models", env=hub.env)] == ["own/model:Q8_0", "own/model"]


def test_a_gguf_file_that_llama_cpp_downloaded_is_used(gguf_hub, tmp_path):
    save_gguf(tmp_path / "hub/models--own--model/snapshots" / gguf_hub.commit / "m-Q8_0.gguf")
    (tmp_path / "hub/models--own--model/refs").mkdir()
    (tmp_path / "hub/models--own--model/refs/main").write_text(gguf_hub.commit)
    assert fetched_for(gguf_hub, "own/model:Q8_0") is fetched_for(gguf_hub, "own/model", HF_HUB_OFFLINE="1") is None


def test_rm_deletes_one_gguf_file_and_the_repository_with_the_last(gguf_hub, fresh_cache, tmp_path):
    here = {"env": gguf_hub.env, "cwd": tmp_path}
    for tag in ("F16", "Q8_0"):
        fetched_for(gguf_hub, f"own/model:{tag}")
    assert "freed" in run("unembed", "models", "rm", "own/model:f16", "--yes", **here).err
    [left] = run_json("unembed", "models", **here)
    assert (left["name"], left["runnable"]) == ("own/model:Q8_0", True)
    assert len(list(fresh_cache.glob("tokenizer-" + "?" * 16))) == 1
    blobs = [path.stat().st_size for path in (tmp_path / "hub").glob("models--*/blobs/*")]
    assert blobs in ([left["disk_bytes"]], [])  # There are none where links can't be made.
    for name in ("own/model:Q8_0", "own/other:F16"):  # The one is copied from the cache, and the other is downloaded.
        mine = run("unembed", "models", "pull", name, "--checkpoints", **here)
        assert (tmp_path / mine.out.strip()).read_bytes() in gguf_hub.files.values()
    run("unembed", "models", "rm", "own/model:Q8_0", "--yes", **here)
    assert not (tmp_path / "hub/models--own--model").exists()
