# docker build -t p2pkv:cuda .                                  for CUDA 13 drivers
# docker build -t p2pkv:cuda --build-arg EXTRA=cuda12 .         for CUDA 12 drivers
# docker build -t p2pkv:cpu --target cpu .
ARG TORCH=2.13.0

FROM python:3.11-slim-bookworm AS base

# Process 1 ignores signals that it has no handler for, so a daemon that is still loading could not be stopped.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

# Models and compiled kernels are all cached under HOME, so one volume keeps them.
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache p2pkv
ENV PIP_NO_CACHE_DIR=1

# An empty project brings the dependencies, in a layer that a change to the code leaves alone.
COPY pyproject.toml /src/
RUN mkdir -p /src/p2pkv /src/proxy/p2pkv_proxy && touch /src/README.md

EXPOSE 10001
ENTRYPOINT ["tini", "-s", "--", "p2pkv"]
# Only the HTTP port leaves the container's loopback, and `docker run -p` decides who reaches it.
CMD ["serve", "--host", "0.0.0.0", "--insecure"]


FROM base AS cpu
ARG TORCH
# The default build of torch brings gigabytes of CUDA libraries.
RUN pip install --index-url https://download.pytorch.org/whl/cpu "torch==${TORCH}" && pip install /src
COPY . /src
RUN pip install --no-deps --force-reinstall /src
USER 10001:10001
ENV HOME=/cache


FROM base AS cuda
# Triton compiles a launcher for each kernel, and NCCL loads libibverbs for RDMA. CUDA itself comes with torch.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRA=cuda13
ARG TORCH
# The cuda12 extra pins a torch of its own.
RUN case "${EXTRA}" in \
      cuda13) pip install "/src[cuda13]" "torch==${TORCH}" ;; \
      cuda12) pip install "/src[cuda12]" ;; \
      *) echo "EXTRA must be cuda13 or cuda12" >&2; exit 1 ;; \
    esac
COPY . /src
RUN pip install --no-deps --force-reinstall /src
USER 10001:10001
ENV HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here and, unlike NVIDIA's container toolkit, does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH="${PATH}:/usr/local/nvidia/bin"
