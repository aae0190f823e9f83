"""Finds the device for PyTorch, and has a child process prove that PyTorch computes on it."""

import logging
import os
import sys
import threading

from . import _native, _probe
from ._info import Backend, DeviceInfo, DeviceType, Inventory
from .errors import DeviceError, Problem, SurefootError

_DEADLINE_SECONDS = 120
_ANSWER = "surefoot-torch "
_CHILD = f"""\
import json, sys
sys.path[:] = json.loads(sys.argv[2])
facts = {{}}
try:
    import torch
    facts.update(version=str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    x = torch.arange(6.0).reshape(2, 3).to(sys.argv[1])
    if (x @ x.T + 1).cpu().tolist() != [[6.0, 15.0], [15.0, 51.0]]:
        raise ArithmeticError("a small product came out wrong")
    if torch.version.cuda and sys.argv[1] != "cpu":
        facts["uuid"] = str(getattr(torch.cuda.get_device_properties(sys.argv[1]), "uuid", ""))
except Exception as error:
    facts["error"] = (str(error).strip() or type(error).__name__).splitlines()[0]
print("\\n{_ANSWER}" + json.dumps(facts))
"""
_WHEELS = "https://pytorch.org/get-started/locally"

_lock = threading.Lock()
_proofs: dict[tuple[str, str | None, str], Problem | None] = {}


def forget() -> None:
    _proofs.clear()


def _is_installed() -> bool:
    from importlib.util import find_spec

    return sys.modules.get("torch") is not None or find_spec("torch") is not None


def _facts(program: str, name: str) -> dict[str, str | None]:
    import json
    import subprocess

    command = [program, "-c", _CHILD, name, json.dumps([str(path) for path in sys.path])]
    try:
        child = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_DEADLINE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        is_late = isinstance(error, subprocess.TimeoutExpired)
        return {"error": f"it gave no answer in {_DEADLINE_SECONDS} s" if is_late else str(error)}
    _, found, answer = child.stdout.decode(errors="replace").rpartition(_ANSWER)
    return (
        dict(json.loads(answer.splitlines()[0]))
        if found
        else {"error": f"it ended with status {child.returncode}"}
    )


def _judge(facts: dict[str, str | None], name: str, device: DeviceInfo) -> Problem | None:
    version, error = facts.get("version"), facts.get("error")
    what = f"PyTorch{f' {version}' if version else ''} cannot use {device.id} ({device.name})"
    builds = {"CUDA": facts.get("cuda"), "ROCm": facts.get("hip")}
    built = next((f"{stack} {release}" for stack, release in builds.items() if release), "the CPU only")
    needed = "ROCm" if device.backend == Backend.ROCM else "CUDA"
    if version and name.startswith("cuda") and not builds[needed]:
        return Problem(what, f"it was built for {built}", f"Install a {needed} build of it: see {_WHEELS}.")
    if error and version and name.startswith("cuda"):
        capability = ".".join(map(str, device.compute_capability or "?"))
        card = f"capability {capability} and driver {device.driver_version}"
        why = f"it was built for {built}, the card has {card}, and it says: {error}"
        return Problem(what, why, f"Install a build that supports both, or update the driver: see {_WHEELS}.")
    if error:
        return Problem(what, error, f"Install it again: see {_WHEELS}.")
    if (
        (theirs := facts.get("uuid"))
        and (device.uuid or "").startswith("GPU-")
        and theirs not in str(device.uuid)
    ):
        why = f"its {name} is the card {theirs}, not {device.uuid}"
        return Problem(what, why, "Name the card by its UUID in CUDA_VISIBLE_DEVICES.")
    return None


def _prove(name: str, device: DeviceInfo) -> Problem | None:
    """Why PyTorch does not compute there, if it is installed and does not."""
    if not _is_installed():
        return None
    if not (program := _probe.interpreter()):
        logging.getLogger("surefoot").warning(
            "PyTorch was not tested on %s: there is no interpreter.", device.id
        )
        return None
    key = name, device.uuid, repr([it for it in os.environ.items() if it[0].endswith(("_DEVICES", "_ORDER"))])
    with _lock:
        if key not in _proofs:
            _proofs[key] = _judge(_facts(program, name), name, device)
        return _proofs[key]


def _gpus() -> list[str]:
    """The working GPUs by score."""
    return [it.id for it in Inventory().devices if it.score and it.device_type != DeviceType.CPU]


def choose(request: str) -> str:
    """The library applies the policy. Here a card that PyTorch fails on is passed over, if allowed."""
    links = [link.strip().lower() for link in request.split(",")]
    candidates = [request]
    for link in links if len(links) > 1 or "auto" in links else []:
        candidates += [*_gpus(), "cpu"] if link == "auto" else [link]
    failed: dict[str, Problem] = {}
    for candidate in candidates:
        try:
            name, route = _native.torch_device(candidate)
        except DeviceError:
            if not failed:
                raise
            continue
        if route in failed:
            continue
        if name != "cpu" and (problem := _prove(name, Inventory().get(route))):
            failed[route] = problem
            continue
        for skipped, reason in failed.items():
            logging.getLogger("surefoot").warning("passed over %s: %s", skipped, reason)
        return "cuda" if name == "cuda:0" else name
    raise DeviceError(*next(iter(failed.values())))


def checks() -> list[tuple[str, str, Problem | None]]:
    """For `doctor`: PyTorch's test on each GPU that it should reach, or else on the CPU."""
    if not _is_installed():
        return []
    import json

    try:
        entries, inventory = json.loads(_native.inventory(False)[0])["devices"], Inventory()
    except SurefootError:
        # The command itself meets the same error, and reports it.
        return []
    named = {it["torch_device"]: inventory.get(it["id"]) for it in entries if it["torch_device"]}
    tested = {name: device for name, device in named.items() if name != "cpu"} or named
    return [(f"torch {name}", device.name, _prove(name, device)) for name, device in tested.items()]
