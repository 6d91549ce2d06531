"""Small models with random weights, and a local server of the Hub's protocol."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
import transformers
from huggingface_hub import constants

TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "image_size": 48,
    "patch_size": 8,
}


def save_image_model(
    directory, model_type="vit", processor=None, seed=0, max_shard_size="1GB", **config
):
    """Write a repository's files. `processor` is the content of preprocessor_config.json."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(config or TRANSFORMER_CONFIG))
    transformers.AutoModel.from_config(config).save_pretrained(
        directory, max_shard_size=max_shard_size
    )
    processor = processor or {"image_processor_type": "ViTImageProcessor", "size": 48}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


class LocalHub(ThreadingHTTPServer):
    """Serves the Hub's download protocol, and lists the names of the files that it sent."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.directory = f"http://127.0.0.1:{self.server_port}", directory
        self.heads, self.requests, self.downloads = {}, [], []

    def publish(self, repository_id, source_directory):
        """Make the files of `source_directory` the head of `main`, and return the commit."""
        content = b"".join(path.read_bytes() for path in sorted(source_directory.iterdir()))
        commit = self.heads[repository_id] = hashlib.sha1(content).hexdigest()
        shutil.copytree(source_directory, self.directory / commit, dirs_exist_ok=True)
        return commit


@contextmanager
def serve_hub(directory):
    with LocalHub(directory) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def use_local_hub(directory):
    """Direct this process's downloads to a `LocalHub`, with an empty cache."""
    with serve_hub(directory / "hub") as server, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", server.url)
        patch.setattr(constants, "HF_HUB_CACHE", str(directory / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        owner, name, action, revision, *file_name = parts
        head = self.server.heads.get(f"{owner}/{name}")
        commit = head if revision == "main" else revision
        if not (head and (self.server.directory / commit).is_dir()):
            return self._respond(404, b"", {"X-Error-Code": "RepoNotFound"})
        path = self.server.directory.joinpath(commit, *file_name)
        if action == "tree":
            entries = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": commit}
                for file in path.iterdir()
            ]
            return self._respond(200, json.dumps(entries).encode(), {})
        if not path.is_file():
            return self._respond(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(path.name)
        etag = hashlib.sha1(content := path.read_bytes()).hexdigest()
        return self._respond(200, content, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _respond(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
