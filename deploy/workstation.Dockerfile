# TensorRT's wheels bring their own CUDA libraries, so the image needs only the driver that `--gpus all` mounts.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY . /source
# For a CUDA 12 driver, put tensorrt-cu12 in place of tensorrt. Add train to run the trainer from this image.
ARG EXTRAS=tensorrt,viewers
RUN python -m venv /opt/usct-edge && /opt/usct-edge/bin/pip install --no-cache-dir "/source[${EXTRAS}]"

FROM python:3.12-slim
COPY --from=build /opt/usct-edge /opt/usct-edge
RUN useradd --uid 1000 --home-dir /data --create-home usct-edge
ENV PATH=/opt/usct-edge/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /data
VOLUME /data
ENTRYPOINT ["usct-edge"]
CMD ["run", "--engine", "mux.plan"]
