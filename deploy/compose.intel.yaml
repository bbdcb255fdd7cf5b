# RENDER_GID=$(stat -c %g /dev/dri/renderD128) docker compose -f compose.yaml -f compose.intel.yaml up -d
services:
  infermux:
    image: infermux:intel
    build:
      target: intel
    devices:
      - /dev/dri
      # The NPU. Remove this line if there is none.
      - /dev/accel
    group_add: ["${RENDER_GID:?set it to the group that owns /dev/dri/renderD128}"]
