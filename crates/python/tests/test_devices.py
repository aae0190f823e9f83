import json

import pytest
from conftest import command, python

# Enough of PyTorch for the child's test. It is right on the devices in WORKS_ON.
TORCH = """
import os, types
import numpy
__version__ = "9.9"
version = types.SimpleNamespace(cuda=os.environ.get("BUILT_FOR"), hip=None)
def properties(name):
    digit = "2" if os.environ.get("SWAPS") else str(1 + int(name[-1]))
    return types.SimpleNamespace(uuid="-".join(digit * n for n in (8, 4, 4, 4, 12)))
cuda = types.SimpleNamespace(get_device_properties=properties)
class Tensor(numpy.ndarray):
    def to(self, name):
        if name not in os.environ["WORKS_ON"].split():
            raise RuntimeError("no kernel image is available")
        return self
    def cpu(self):
        return self
def arange(end):
    return numpy.arange(end).view(Tensor)
"""


@pytest.fixture
def torch(tmp_path, driver):
    (tmp_path / "torch.py").write_text(TORCH)
    return driver | {"PYTHONPATH": str(tmp_path), "WORKS_ON": "cpu"}


def test_importing_is_light():
    python("import sys; assert not {'numpy', 'torch', 'ray', 'typing_extensions'} & set(sys.modules)")


def test_both_views_show_one_inventory_and_start_no_driver(driver):
    python(
        """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from surefoot import Backend, DeviceManager, DeviceType
        manager, accelerator = DeviceManager.get_instance(), surefoot.get_accelerator()
        assert set(ThreadPoolExecutor().map(lambda _: DeviceManager.get_instance(), range(8))) == {manager}
        best = manager.get_best_device()
        assert [it.id for it in manager.get_all_devices()][:3] == ["cuda:1", "cuda:0", "cpu"]
        assert [it.id for it in accelerator.devices][:3] == ["cuda:0", "cuda:1", "cpu"]
        assert [it.device_id for it in accelerator.devices] == list(range(accelerator.device_count))
        assert best == accelerator.get_device(1) == accelerator.get_device("cuda:1")
        assert best == accelerator.current_device and (best.name, best.total_memory) == ("Card 1", 24 << 30)
        assert (best.device_type, best.backend) == (DeviceType.DISCRETE_GPU, Backend.CUDA)
        assert (best.compute_capability, best.multiprocessor_count) == ((8, 6), 84)
        assert (best.score, best.available, best.error, best.utilization) == (125, True, None, None)
        assert surefoot.cuda_available() and accelerator.cuda_available and not surefoot.metal_available()
        assert manager.get_pytorch_device() == manager.get_pytorch_device("gpu") == "cuda:1"

        assert accelerator.select_device(0).id == accelerator.current_device.id == "cuda:0"
        assert manager.get_pytorch_device() == "cuda"
        free, total = accelerator.get_memory_info("cpu")
        assert 0 < free <= total == accelerator.get_device(2).total_memory
        for missing in 99, "cuda:7":
            with pytest.raises(surefoot.DeviceError, match="cuda:1"):
                accelerator.select_device(missing)
        manager.refresh()
        assert "libcuda" not in open("/proc/self/maps").read()
        if (child := os.fork()) == 0:
            manager.refresh()
            os._exit(accelerator.current_device.device_id + 5)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        """,
        **driver,
    )


def test_a_crashing_driver_is_a_broken_device(driver, tiny):
    logged = python(
        f"""
        manager = surefoot.DeviceManager.get_instance()
        (broken,) = [it for it in manager.get_all_devices() if not it.available]
        assert "SIGSEGV" in broken.error and broken.score == 0
        assert broken not in surefoot.get_accelerator().devices
        assert manager.get_pytorch_device() == "cpu"
        with pytest.raises(surefoot.DeviceError, match="SIGSEGV"):
            manager.get_pytorch_device("gpu")
        model = surefoot.load("{tiny}")
        assert str(model.device) == "cpu" and "SIGSEGV" in model.device.passed_over[0][1].why
        manager.log_device_info()
        """,
        **driver,
        STAND_IN_CRASHES="1",
    )
    assert logged.count("SIGSEGV") == 3, logged


def test_variables_set_the_default(driver):
    choice = "assert surefoot.DeviceManager.get_instance().get_pytorch_device() == "
    python(choice + "'cuda'", **driver, SUREFOOT_DEVICE="cuda:0")
    python(choice + "'cpu' and not surefoot.cuda_available()", **driver, DEVICE_SELECTION_MODE="cpu-only")


def test_a_cpu_only_wheel_is_explained(torch):
    logged = python(
        """
        manager = surefoot.DeviceManager.get_instance()
        assert manager.get_pytorch_device() == manager.get_pytorch_device("cuda:0,cpu") == "cpu"
        with pytest.raises(surefoot.DeviceError, match="9.9 cannot use cuda:1.*the CPU only.*CUDA build"):
            manager.get_pytorch_device("gpu")
        """,
        **torch,
    )
    assert "passed over cuda:1" in logged and "passed over cuda:0" in logged
    checks = {it["route"]: it for it in json.loads(command("doctor", "--json", **torch).stdout)["checks"]}
    assert checks["torch cuda:0"]["problem"]["why"] == "it was built for the CPU only"
    assert "the CPU only" in command("doctor", **torch).stdout


def test_a_mismatched_wheel_is_passed_over_for_the_card_that_it_runs_on(torch):
    torch |= {"BUILT_FOR": "13.0", "WORKS_ON": "cuda:0"}
    logged = python("assert surefoot.DeviceManager.get_instance().get_pytorch_device() == 'cuda'", **torch)
    assert "CUDA 13.0" in logged and "capability 8.6" in logged and "no kernel image" in logged
    python(
        """
        with pytest.raises(surefoot.DeviceError, match="its cuda:0 is the card 2222"):
            surefoot.DeviceManager.get_instance().get_pytorch_device("cuda:0")
        """,
        **torch,
        SWAPS="1",
    )
