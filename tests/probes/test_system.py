import sys
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from deepseed_callbacks.probes.nvml import KEYS, Gpu
from tests.simulated_gpu import SimulatedMachine
from tests.support import mlp, watched

_ALIASES = {
    "nvmlDeviceGetTemperatureV": "Temperature",
    "nvmlDeviceGetCurrentClocksThrottleReasons": "CurrentClocksEventReasons",
}


class FakeNvml:
    """Cards by UUID. A field that holds an error code raises it, as the real library would."""

    NVMLError, NVML_TEMPERATURE_GPU = pynvml.NVMLError, 0

    def __init__(self, cards):
        self.cards = cards

    def __getattr__(self, name):
        if name == "nvmlDeviceGetTemperatureV" and not hasattr(pynvml, name):  # as in the oldest supported version
            raise AttributeError(name)
        assert hasattr(pynvml, name), f"NVML has no {name}"

        def query(card=None, *args):
            value = None if card is None else card[_ALIASES.get(name, name.removeprefix("nvmlDeviceGet"))]
            if isinstance(value, pynvml.NVMLError):
                raise value
            return value

        return query

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if uuid not in self.cards:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return self.cards[uuid]

    def nvmlDeviceGetMigDeviceHandleByIndex(self, card, index):
        return self.nvmlDeviceGetHandleByUUID(card["slices"][index] if index < len(card["slices"]) else "")


UNSUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
QUERIES = ["UtilizationRates", "MemoryInfo", "Temperature", "PowerUsage", "CurrentClocksEventReasons"]


def card(number=1, **changes):
    values = [SimpleNamespace(gpu=10 * number), SimpleNamespace(used=number, total=100), 60, 70_000, 0x04]
    return dict(zip(QUERIES, values, strict=True)) | {"MigMode": UNSUPPORTED, "MaxMigDeviceCount": 7} | changes


@pytest.mark.parametrize("visible", ["2,0", "GPU-c,GPU-a", "", "0,1,2,3"])
def test_the_card_is_picked_by_uuid_whatever_cuda_numbers_it(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    nvml = FakeNvml({f"GPU-{name}": card(number) for number, name in enumerate("abcd")})
    assert Gpu(nvml, "c", 0).read() == dict(zip(KEYS, [20, 2, 60, 70, 0], strict=True))
    unknown = Gpu(nvml, "z", 0)
    assert unknown.read() == {} and set(unknown.failures) == set(KEYS)


@pytest.mark.parametrize(("visible", "uuid"), [("MIG-s", "a"), ("", "s"), ("", "a")])
def test_a_mig_slice_gives_its_own_memory_and_no_utilization(monkeypatch, visible, uuid):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    parent = card(9, MigMode=[1, 1], slices=["MIG-s"], MemoryInfo=pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION))
    values = Gpu(FakeNvml({"GPU-a": parent, "MIG-s": card(3, UtilizationRates=UNSUPPORTED)}), uuid, 0).read()
    assert values["gpu/memory_used_bytes"] == 3 and "gpu/utilization" not in values


def test_among_several_mig_slices_none_is_guessed():
    cards = {"GPU-a": card(MigMode=[1, 1], slices=["MIG-s", "MIG-t"]), "MIG-s": card(), "MIG-t": card()}
    assert Gpu(FakeNvml(cards), "a", 0).read() == {}


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize(("query", "key"), list(zip(QUERIES, KEYS, strict=True)))
def test_a_failing_query_loses_only_its_own_metric(query, key, code):
    gpu = Gpu(FakeNvml({"GPU-a": card(**{query: pynvml.NVMLError(code)})}), "a", 0)
    assert set(gpu.read()) == set(KEYS) - {key} and list(gpu.failures) == [key]


def test_a_total_of_zero_gives_no_memory_and_heat_counts_as_throttling():
    values = Gpu(
        FakeNvml({"GPU-a": card(MemoryInfo=SimpleNamespace(used=0, total=0), CurrentClocksEventReasons=0x20)}), "a", 0
    ).read()
    assert "gpu/memory_used_bytes" not in values and values["gpu/throttled"] == 1


@pytest.mark.parametrize(
    ("removed", "lost"), [("Temperature", set()), ("TemperatureV", set()), ("PowerUsage", {"gpu/power_w"})]
)
def test_a_query_that_the_library_lacks_costs_at_most_its_own_metric(removed, lost):
    if removed == "Temperature" and not hasattr(pynvml, "nvmlDeviceGetTemperatureV"):
        lost = {"gpu/temperature_c"}  # an older library has no other query for it

    class Lacking(FakeNvml):
        def __getattr__(self, name):
            if name == f"nvmlDeviceGet{removed}":
                raise AttributeError(name)
            return super().__getattr__(name)

    assert set(Gpu(Lacking({"GPU-a": card()}), "a", 0).read()) == set(KEYS) - lost


def _run_on_card(use_machine, steps):
    cuda = use_machine(SimulatedMachine()).cuda
    cuda.keeps_up = True
    cuda.get_device_properties = lambda device: SimpleNamespace(name="Tesla T4", total_memory=100, uuid="a")
    return watched(mlp(), (time.sleep(0.1) or torch.ones(2, 8) for _ in range(steps)))


def test_gpu_and_host_metrics_reach_the_run(use_machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", FakeNvml({"GPU-a": card(4)}))
    scalars = _run_on_card(use_machine, 20).scalars
    assert set(scalars["gpu/utilization"].dropna()) == {40}
    assert scalars["host/ram_bytes"].max() == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert 0 <= scalars["host/cpu"].max() <= 100 * psutil.cpu_count()


def test_training_works_without_the_nvml_package(use_machine, monkeypatch, warned):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    run = _run_on_card(use_machine, 3)
    assert "nvidia-ml-py is not" in run.meta["unavailable"]["gpu/utilization"].replace(" package", "") and not warned()
