"""`flash_sdp_enabled()`, `cudnn.version()`, `torch.cuda.device_count()` and their kin stop a trace.

Each is asked once at trace time, just where eager would ask it. What can change is guarded.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, queries, rules, tracing, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

_DEVICE = """device_count current_device is_initialized is_bf16_supported is_tf32_supported get_device_name
    get_device_capability get_device_properties can_device_access_peer is_current_stream_capturing"""

FACTS = {
    "torch": "is_vulkan_available",
    "torch.amp": "is_autocast_available",
    "torch.backends.cpu": "get_cpu_capability",
    "torch.backends.cuda": "is_built is_flash_attention_available is_ck_sdpa_available",
    "torch.backends.cudnn": "is_available version",
    "torch.backends.cusparselt": "is_available version get_max_alg_id",
    "torch.backends.kleidiai": "is_available",
    "torch.backends.mkl": "is_available",
    "torch.backends.mkldnn": "is_available is_acl_available",
    "torch.backends.mps": """is_available is_built is_mpp_available is_macos_or_newer is_macos13_or_newer
        get_name get_core_count""",
    "torch.backends.nnpack": "is_available",
    "torch.backends.openmp": "is_available",
    "torch.backends.opt_einsum": "is_available get_opt_einsum",
    "torch.cpu": """is_available is_initialized device_count current_device get_capabilities
        _is_avx2_supported _is_avx512_supported _is_avx512_bf16_supported _is_vnni_supported
        _is_amx_tile_supported _is_amx_fp16_supported""",
    "torch.cuda": "is_available get_arch_list get_gencode_flags",
    "torch.cuda.amp": "amp_definitely_not_available",
    "torch.mps": "is_available device_count",
    "torch.xpu": "is_available get_arch_list get_gencode_flags",
}
SETTINGS = {
    "torch": """get_float32_matmul_precision get_deterministic_debug_mode
        is_deterministic_algorithms_warn_only_enabled""",
    "torch.accelerator": """is_available device_count current_accelerator current_device_index
        current_device_idx get_device_capability""",
    "torch.backends": "flags_frozen",
    "torch.backends.cuda": """flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled
        fp16_bf16_reduction_math_sdp_allowed""",
    "torch.cuda": f"{_DEVICE} get_sync_debug_mode get_allocator_backend",
    "torch.xpu": _DEVICE,
}
# With an argument these change the setting.
PREFERENCES = {
    "torch.backends.cuda": """preferred_linalg_library preferred_blas_library preferred_rocm_fa_library
        cublas_workspace_size cublaslt_workspace_size blas_workspace_size"""
}
_SETTERS = {
    "torch": "set_float32_matmul_precision",
    "torch.backends.cuda": """enable_flash_sdp enable_mem_efficient_sdp enable_math_sdp enable_cudnn_sdp
        allow_fp16_bf16_reduction_math_sdp""",
}


def functions(table: dict[str, str]) -> list[Any]:
    """Those that the installed torch has."""
    found = [
        getattr(sys.modules.get(module), name, None) for module in table for name in table[module].split()
    ]
    return [function for function in found if function is not None]


def _fact(call: calls.Call) -> Variable | None:
    if call.args and isinstance(call.args[0], torch._dynamo.variables.PythonModuleVariable):
        return queries.fold(call.tx, call.function, call.args[0].value)  # `mkldnn.is_available` is a method.
    return queries.folded(call)


class _ReadSettings:
    """Noted on a trace that has read one."""


def _setting(call: calls.Call) -> Variable | None:
    tracing.notes(call.tx, _ReadSettings)
    return queries.asked(call)


def _preference(call: calls.Call) -> Variable | None:
    known = call.constants()
    return _setting(call) if known and all(arg is None for arg in (*known[0], *known[1].values())) else None


def _setter(call: calls.Call) -> None:
    """Stock torch runs a setter while tracing, so the guard of an earlier read would see the new value."""
    if tracing.notes_if_any(call.tx, _ReadSettings):
        variables.decline(
            f"{call.function.__name__}() changes a setting for good after the region has read one. "
            "Call it outside the region, or use sdpa_kernel."
        )


def apply() -> Iterator[Undo]:
    native = torch._dynamo.variables.torch.constant_fold_functions
    for table, handler in (
        (FACTS, _fact),
        (SETTINGS, _setting),
        (PREFERENCES, _preference),
        (_SETTERS, _setter),
    ):
        for function in functions(table):
            if function not in native:
                yield calls.intercept(getattr(function, "__func__", function), handler)
    for name in ("_BlasBackend", "_LinalgBackend", "_ROCmFABackend"):
        if hasattr(torch._C, name):
            yield rules.constant_type(getattr(torch._C, name))


def probe() -> None:
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * (torch.cuda.device_count() + 1) + torch.backends.cuda.flash_sdp_enabled()

    def scenario(wrap: Any) -> list[torch.Tensor]:
        wrapped = wrap(scale)
        before = wrapped(torch.ones(2))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return [before, wrapped(torch.ones(2))]

    assert_scenario(scenario)


PATCH = Patch(
    id="backends.queries",
    summary="Ask torch.backends, torch.cuda, torch.cpu, torch.amp and torch.accelerator about the machine",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
