"""A real ComfyUI on loopback, with this pack cloned into it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
COMFYUI = Path(os.environ.get("COMFYUI_PATH") or ROOT / ".cache/ComfyUI")
# What our own requirements add to ComfyUI's, and Triton, which torch lacks on Windows and macOS.
OPTIONAL = ("vulkan", "threadpoolctl", "triton", "diffusers", "platformdirs")

# A plain clone is not installed, so the server must not find the development install either.
_LAUNCH = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "aule" not in getattr(finder, "__module__", "")]
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.argv[0] = "main.py"
runpy.run_path("main.py", run_name="__main__")
"""


def copy_project(target):
    """What a clone of the working tree would hold."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    return target


def tiny_models():
    base = ROOT / ".cache/tiny-models"
    if not (base / "models/diffusion_models/tiny_sd3.safetensors").exists():
        subprocess.run([sys.executable, Path(__file__).parent / "tiny_checkpoints.py", COMFYUI, base], check=True)
    return base / "models"


class Graph(dict):
    """`graph.KSampler(model=...)` adds a node, and returns the link to its first output."""

    def __getattr__(self, class_type):
        def add(**inputs):
            self[node := str(len(self) + 1)] = {"class_type": class_type, "inputs": inputs}
            return [node, 0]

        return add


def output(link, index):
    return [link[0], index]


class Server:
    def __init__(self, port, base, process):
        self.url, self.base, self.process = f"http://127.0.0.1:{port}", base, process

    @property
    def log(self):
        return (self.base / "log.txt").read_text()

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            return json.loads(error.read())

    def wait(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                if result := condition():
                    return result
            time.sleep(0.05)
        raise AssertionError(f"ComfyUI died or timed out:\n{self.log[-3000:]}")

    def queue(self, graph):
        answer = self.request("/prompt", {"prompt": graph})
        assert "prompt_id" in answer, answer
        assert not answer["node_errors"], answer
        return answer["prompt_id"]

    def result(self, prompt_id, seconds=600):
        return self.wait(lambda: self.request(f"/history/{prompt_id}").get(prompt_id), seconds)

    def run(self, graph):
        """The outputs by node."""
        entry = self.result(self.queue(graph))
        assert entry["status"]["status_str"] == "success", self.log[-4000:]
        return entry["outputs"]


@contextlib.contextmanager
def serve(base, hidden=(), clones=("aule",), flags=(), **variables):
    for folder in ("input", "output", "user"):
        (base / folder).mkdir()
    shutil.copytree(tiny_models(), base / "models", copy_function=os.symlink)
    for name in clones:
        copy_project(base / "custom_nodes" / name)
    shutil.copy(Path(__file__).parent / "probe_nodes.py", base / "custom_nodes")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-u", "-c", _LAUNCH, " ".join(hidden), "--cpu", "--listen=127.0.0.1", f"--port={port}"]
    command += ["--disable-api-nodes", "--disable-auto-launch", f"--base-directory={base}"]
    command += ["--database-url=sqlite:///:memory:", "--cache-lru=50", *flags]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment |= {"AULE_CACHE_DIR": str(base / "cache"), **variables}
    with (base / "log.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=COMFYUI, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        server = Server(port, base, process)
        server.wait(lambda: server.request("/system_stats"), 180)
        yield server
    finally:
        process.kill()
        process.wait()
