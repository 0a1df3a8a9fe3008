"""A headless ComfyUI on loopback, and the example workflow as a prompt for it."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch

PACK = Path(__file__).parents[2] / "comfyui"
_OPTIONS = (
    *("--cpu", "--fp32-text-enc", "--listen", "127.0.0.1", "--disable-auto-launch"),
    *("--disable-api-nodes", "--database-url", "sqlite:///:memory:"),
)


class Server:
    def __init__(self, base, port):
        self.base, self._address, self._numbers = (
            base,
            f"http://127.0.0.1:{port}",
            itertools.count(),
        )

    def ask(self, route, body=None):
        request = Request(self._address + route, body and json.dumps(body).encode())
        try:
            with build_opener(ProxyHandler({})).open(request) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def log(self):
        return (self.base / "log").read_text()

    def run(self, nodes):
        """`nodes` has each one's class and inputs. Returns what a node named "keep" got."""
        prompt = {name: {"class_type": kind, "inputs": {**i}} for name, (kind, i) in nodes.items()}
        path = self.base / f"{next(self._numbers)}.pt"
        if "keep" in prompt:
            prompt["keep"]["inputs"]["path"] = str(path)
        reply = self.ask("/prompt", {"prompt": prompt})
        assert not reply["node_errors"]
        while not (history := self.ask(f"/history/{reply['prompt_id']}")):
            time.sleep(0.1)
        kind, details = history[reply["prompt_id"]]["status"]["messages"][-1]
        if kind != "execution_success":
            raise RuntimeError("".join([details["exception_message"], *details["traceback"]]))
        return torch.load(path) if "keep" in prompt else None

    def example(self):
        """As the browser sends it, but with no node bypassed."""
        workflow = json.loads((PACK / "example_workflows" / "flux_fpx.json").read_text())
        links = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
        nodes = {}
        for node in workflow["nodes"]:
            inputs = {each["name"]: links[each["link"]] for each in node["inputs"]}
            order = self.ask(f"/object_info/{node['type']}")[node["type"]]["input_order"]
            names = (
                name for names in map(order.get, ("required", "optional")) for name in names or ()
            )
            values = (value for value in node["widgets_values"] if value != "randomize")
            inputs |= dict(zip([name for name in names if name not in inputs], values, strict=True))
            nodes[str(node["id"])] = node["type"], inputs
        return nodes


@contextmanager
def serving(comfyui, base):
    (nodes := base / "custom_nodes").mkdir()
    shutil.copytree(PACK, nodes / "fpx")
    (nodes / "probes.py").symlink_to(Path(__file__).with_name("comfyui_probes.py"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "main.py", *_OPTIONS, "--port", str(port), "--base-directory", base]
    server = Server(base, port)
    with (
        (base / "log").open("w") as log,
        subprocess.Popen(command, cwd=comfyui, stdout=log, stderr=log) as process,
    ):
        try:
            while True:
                assert process.poll() is None, server.log()
                with suppress(OSError):
                    server.ask("/queue")
                    break
                time.sleep(0.5)
            yield server
        finally:
            process.kill()
