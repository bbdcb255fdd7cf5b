# From the repository's root: docker build -f deploy/Dockerfile --target cpu -t infermux:cpu .
#
#   cpu    OpenVINO and llama.cpp
#   intel  the same, with Intel's GPU and NPU drivers
#   cuda   the same, with llama.cpp built for CUDA, and vLLM in /opt/vllm
#
# Every base is Ubuntu 24.04, so an environment that is built on one runs on the others.
ARG BASE=docker.io/library/ubuntu:24.04
ARG INTEL_BASE=docker.io/openvino/ubuntu24_runtime:2026.4.0
ARG CUDA_BASE=docker.io/nvidia/cuda:13.0.2-devel-ubuntu24.04


FROM ${BASE} AS source
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY gateway gateway
COPY plugins plugins


FROM ${BASE} AS build
# The flags of `infermux engines install llamacpp`, for a mirror or an archive of your own.
ARG LLAMA_CPP="--from release"
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv \
 && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 XDG_DATA_HOME=/opt/infermux/share
COPY --from=source /src /src
RUN python3 -m venv /opt/infermux \
 && /opt/infermux/bin/pip install --constraint /src/constraints.txt /src
RUN /opt/infermux/bin/infermux engines install llamacpp ${LLAMA_CPP} \
 && chmod -R a+rX /opt/infermux/share


# It stays a development image, because vLLM compiles kernels when it loads a model.
FROM ${CUDA_BASE} AS cuda
ARG VLLM_VERSION=0.32.0
RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-dev python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --create-home --home-dir /data infermux
ENV PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/vllm && /opt/vllm/bin/pip install "vllm[audio]==${VLLM_VERSION}"
COPY constraints.txt /
# The driver's library is there only when the container runs, so the linker must do without it.
RUN python3 -m venv /opt/infermux \
 && CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_CUDA=ON -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined" \
    /opt/infermux/bin/pip install --constraint /constraints.txt llama-cpp-python
COPY --from=source /src /src
RUN /opt/infermux/bin/pip install --constraint /constraints.txt "/src[llamacpp]"
COPY deploy/config /etc/infermux
ENV PATH=/opt/infermux/bin:$PATH HOME=/data INFERMUX_CONFIG=/etc/infermux/nvidia.toml
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["tini", "--", "infermux"]
CMD ["serve", "--host", "0.0.0.0"]


FROM ${INTEL_BASE} AS intel
USER root
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --create-home --home-dir /data infermux
COPY --from=build /opt/infermux /opt/infermux
COPY deploy/config /etc/infermux
# The base is here for its drivers. Its own OpenVINO must not shadow the one that is pinned.
ENV PYTHONPATH="" LD_LIBRARY_PATH=""
ENV PATH=/opt/infermux/bin:$PATH HOME=/data INFERMUX_CONFIG=/etc/infermux/intel-laptop.toml
ENV XDG_DATA_HOME=/opt/infermux/share
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["tini", "--", "infermux"]
CMD ["serve", "--host", "0.0.0.0"]


# Last, so that it is the default.
FROM ${BASE} AS cpu
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --create-home --home-dir /data infermux
COPY --from=build /opt/infermux /opt/infermux
COPY deploy/config /etc/infermux
ENV PATH=/opt/infermux/bin:$PATH HOME=/data INFERMUX_CONFIG=/etc/infermux/cpu.toml
ENV XDG_DATA_HOME=/opt/infermux/share
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["tini", "--", "infermux"]
CMD ["serve", "--host", "0.0.0.0"]
