"""A stand-in for NVML, for machines without a GPU. It answers from the JSON file that STAND_IN_NVML names.

The file has a list of devices, each with `uuid`, `name`, and optionally `used`, `total`, `load`, `compute` and
`graphics` (pairs of pid and bytes) and `instances` (MIG devices), or `forbidden`. What a device lacks is not supported.
"""

import json
import os
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _devices():
    try:
        with open(os.environ["STAND_IN_NVML"]) as file:
            return json.load(file)
    except (KeyError, OSError, ValueError):
        raise NVMLError("Driver Not Loaded") from None


def _get(holder, key):
    try:
        return holder[key]
    except LookupError:
        raise NVMLError("Not Supported") from None


def _processes(pairs):
    return [SimpleNamespace(pid=pid, usedGpuMemory=memory) for pid, memory in pairs]


def nvmlInit():
    _devices()


def nvmlDeviceGetCount():
    return len(_devices())


def nvmlDeviceGetHandleByIndex(index):
    if (device := _get(_devices(), index)).get("forbidden"):
        raise NVMLError("Insufficient Permissions")
    return device


def nvmlDeviceGetUUID(device):
    return device["uuid"]


def nvmlDeviceGetName(device):
    return device["name"]


def nvmlDeviceGetMemoryInfo(device):
    return SimpleNamespace(used=_get(device, "used"), total=_get(device, "total"))


def nvmlDeviceGetUtilizationRates(device):
    return SimpleNamespace(gpu=_get(device, "load"))


def nvmlDeviceGetComputeRunningProcesses(device):
    return _processes(_get(device, "compute"))


def nvmlDeviceGetGraphicsRunningProcesses(device):
    return _processes(_get(device, "graphics"))


def nvmlDeviceGetMigMode(device):
    return [int(bool(_get(device, "instances")))] * 2


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    return _get(device["instances"], index)
