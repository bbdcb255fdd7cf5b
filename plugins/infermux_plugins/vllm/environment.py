"""The variables that vLLM is started with."""

import os
import re

_SAFEGUARDS = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
}
_WITHHELD = re.compile(
    # These open routes, run code or fetch files.
    r"VLLM_(SERVER_DEV_MODE|ALLOW_INSECURE_SERIALIZATION|ALLOW_RUNTIME_LORA_UPDATING"
    r"|MEDIA_CONNECTOR|USE_MODELSCOPE|LOOPBACK_IP"
    # These would take more than the reservation.
    r"|CPU_KVCACHE_SPACE|DP_\w+"
    # Kubernetes sets this to a URL beside a service named vllm, and vLLM then does not start.
    r"|PORT)"
    r"|\w+_(KEY|TOKEN|SECRET|PASSWORD)"
)


def environment(placed: dict[str, str], api_key: str) -> dict[str, str]:
    """Return the gateway's VLLM_* and NCCL_* variables, overridden by safeguards and `placed`."""
    passed = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("VLLM_", "NCCL_")) and not _WITHHELD.fullmatch(name)
    }
    return passed | _SAFEGUARDS | placed | {"VLLM_API_KEY": api_key}
