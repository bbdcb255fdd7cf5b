# docker compose -f compose.yaml -f compose.cuda.yaml up -d
# The host needs NVIDIA's Container Toolkit, and a driver for CUDA 13.
services:
  infermux:
    image: infermux:cuda
    build:
      target: cuda
    # vLLM's workers share tensors through it.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
