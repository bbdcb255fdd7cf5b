"""The variables that keep other makers' programs from reporting home."""

NO_TELEMETRY = dict.fromkeys(
    ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"), "1"
)
