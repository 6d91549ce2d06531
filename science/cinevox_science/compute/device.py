"""Selection of the device and of the numerical precision."""

import os
import platform
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cinevox_science.arrays import Array
from cinevox_science.compute import onednn
from cinevox_science.errors import DeviceError

# `catch_warnings` is not thread-safe, and could leave every warning of the process disabled.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


@cache
def get_device() -> torch.device:
    """Return the GPU if one is assigned to this process. If it is unusable, raise `DeviceError`."""
    if not (assignment := _describe_gpu_assignment()):
        return torch.device("cpu")
    try:
        # A build without kernels for this GPU initializes, and fails only when it runs one.
        ones = torch.ones(1, 8, 8, 8, device="cuda")
        float(functional.conv2d(ones @ ones, ones).sum())
    except (AssertionError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"{assignment}, but torch {torch.__version__} cannot use the GPU: {reason}. Install a "
            "driver and a torch build that support it, or set CUDA_VISIBLE_DEVICES=-1 for the CPU."
        ) from None
    # Some images enable TF32 products, whose 10-bit mantissa would change the selected penalties.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return torch.device("cuda")


def _describe_gpu_assignment() -> str | None:
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        is_assigned = re.match(r"\d|GPU-|MIG-", visible_devices)
        return f"CUDA_VISIBLE_DEVICES is {visible_devices}" if is_assigned else None
    has_gpu = any(Path("/dev").glob("nvidia[0-9]*")) or torch.cuda.is_available()
    return "This machine has an NVIDIA GPU" if has_gpu else None


def get_device_name() -> str:
    if get_device().type == "cuda":
        return f"cuda ({torch.cuda.get_device_name()})"
    return f"cpu ({platform.machine()})"


def get_convolution_dtype(precision: str) -> torch.dtype:
    # cuDNN would otherwise round float32 inputs to a 10-bit mantissa (TF32).
    torch.backends.cudnn.allow_tf32 = False
    return torch.float32 if precision == "float32" else get_fast_dtype()


def get_fast_dtype() -> torch.dtype:
    """Return bfloat16 if the hardware supports it; its emulation is slower than float32."""
    if get_device().type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = _has_instructions(["avx512_bf16", "amx_bf16"], ["BF16"])
    return torch.bfloat16 if is_native else torch.float32


def uses_int8(precision: str) -> bool:
    """int8 requires VNNI: without it, sums of 8-bit products saturate."""
    is_requested = precision == "fast" and get_device().type == "cpu"
    has_vnni = _has_instructions(["avx512_vnni", "avx_vnni"], ["VNNI", "BF16"])
    return is_requested and has_vnni and onednn.probe_quantized_convolution()


def probe_operators() -> dict[str, bool]:
    """Whether each private operator passes its probe and is in use. Empty on a GPU."""
    if get_device().type != "cpu":
        return {}
    convolutions = {
        f"{ndim - 2}-D {dtype} convolution": onednn.probe_packed_convolution(dtype, ndim)
        for dtype in (torch.float32, get_fast_dtype())
        for ndim in (4, 5)
    }
    return {
        "matrix product": onednn.probe_matrix_product(),
        "block product": onednn.probe_block_product(),
        "int8 convolution": uses_int8("fast"),
        **convolutions,
    }


def _has_instructions(cpu_features: list[str], isa_names: list[str]) -> bool:
    """Whether the CPU has any of `cpu_features`, and `ONEDNN_MAX_CPU_ISA` allows `isa_names`."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper()
    is_allowed = any(x in max_isa for x in (*isa_names, "AMX", "AVX10", "FP16", "ALL", "DEFAULT"))
    is_usable = is_allowed and onednn.is_available()
    return is_usable and any(map(torch.cpu.get_capabilities().get, cpu_features))


def to_device(array: Array, dtype: torch.dtype | None = torch.float32, copy: bool = True) -> Tensor:
    """Convert `array` to a tensor on the device. Without `copy` it must not be modified."""
    return convert_to_tensor(array).to(get_device(), dtype, copy=copy)


def convert_to_tensor(array: Array) -> Tensor:
    """Return a CPU tensor that may share the memory of `array`, and must not be modified."""
    if min(array.strides, default=0) < 0:
        array = np.array(array)
    return torch.from_numpy(array)


def copy_to_device_async(array: Array) -> Tensor:
    """Copy `array` to the device. Pinned memory lets a GPU overlap the copy with computation."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().cuda(non_blocking=True) if get_device().type == "cuda" else tensor


def to_numpy(tensor: Tensor) -> Array:
    return tensor.cpu().numpy()
