# docker build --target gpu -t fastdeploy-lite:gpu .
# docker build --target cpu -t fastdeploy-lite:cpu .
# docker build --target router -t fastdeploy-lite:router .
# Paddle's build for 12.6 refuses Blackwell GPUs, and that for 13.0 needs a newer driver.
ARG CUDA_VERSION=12.9.1

FROM ubuntu:24.04 AS cpu-build
COPY scripts/install_system_packages.sh /tmp/
RUN /tmp/install_system_packages.sh build
WORKDIR /app
COPY . .
RUN PIP_NO_CACHE_DIR=1 scripts/install.sh

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS gpu-build
ARG CUDA_VERSION
COPY scripts/install_system_packages.sh /tmp/
RUN /tmp/install_system_packages.sh build
WORKDIR /app
COPY . .
# setup.py imports Paddle, which links to the driver's library. A build has only the toolkit's stub of it.
RUN ln -s libcuda.so /usr/local/cuda/lib64/stubs/libcuda.so.1 && \
    PADDLE_CUDA="cu$(echo "${CUDA_VERSION%.*}" | tr -d .)" \
    LD_LIBRARY_PATH="/usr/local/cuda/lib64/stubs:${LD_LIBRARY_PATH}" PIP_NO_CACHE_DIR=1 scripts/install.sh

FROM python:3.12-slim AS router
COPY requirements/router.lock /tmp/
RUN pip install --no-cache-dir --no-deps -r /tmp/router.lock
USER 10001
EXPOSE 8000
# A preempted request's 500 is final, and says nothing of its node's health.
ENTRYPOINT ["vllm-router", "--host", "0.0.0.0", "--port", "8000", "--disable-retries", "--disable-circuit-breaker"]

FROM ubuntu:24.04 AS runtime
COPY scripts/install_system_packages.sh /tmp/
RUN /tmp/install_system_packages.sh run && \
    useradd --uid 10001 --create-home server && \
    install --directory --owner server /models
ENV HF_HOME=/models PATH=/app/.venv/serve/bin:$PATH
USER 10001
WORKDIR /app
VOLUME /models
EXPOSE 8000
# The first start may have to download the model.
HEALTHCHECK --interval=30s --timeout=5s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
# Inside a container, loopback cannot be published. `docker run -p 127.0.0.1:8000:8000` keeps it local.
ENTRYPOINT ["python", "-m", "fastdeploy_lite.entrypoints.openai.api_server", "--host", "0.0.0.0"]

# paddlepaddle-gpu brings the CUDA libraries as wheels, and the container runtime brings the driver.
FROM runtime AS gpu
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=gpu-build /app /app

FROM runtime AS cpu
COPY --from=cpu-build /app /app
