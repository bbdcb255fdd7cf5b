"""The environment variables that turn off third-party telemetry."""

NO_TELEMETRY = dict.fromkeys(
    ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"), "1"
)
