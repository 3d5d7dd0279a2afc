# docker build -t p2pkv .                              for CUDA 13 drivers
# docker build -t p2pkv --build-arg EXTRA=cuda12 .     for CUDA 12 drivers
# The CUDA libraries come with torch. Without a GPU, the same image runs on the CPU.
FROM python:3.12-slim

# Triton compiles a small launcher for each kernel.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

ARG EXTRA=cuda13
COPY pyproject.toml README.md /src/
COPY p2pkv /src/p2pkv
COPY proxy /src/proxy
RUN pip install --no-cache-dir "/src[${EXTRA}]" && rm -r /src

RUN useradd --create-home p2pkv && install -d -o p2pkv /home/p2pkv/.cache
USER p2pkv
ENV TRITON_CACHE_DIR=/home/p2pkv/.cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 10001
ENTRYPOINT ["p2pkv"]
# Only the HTTP port leaves the container's loopback, and `docker run -p` decides who reaches it.
CMD ["serve", "--host", "0.0.0.0", "--insecure"]
