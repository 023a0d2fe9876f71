# The tag must match the board's Jetson Linux, which /etc/nv_tegra_release gives. r36.4 is JetPack 6.1 and 6.2.
ARG BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0
FROM ${BASE}
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc python3-dev python3-libnvinfer python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
# The environment sees JetPack's own TensorRT, whose bindings were built for NumPy 1.
RUN python3 -m venv --system-site-packages /opt/usct-edge \
    && /opt/usct-edge/bin/pip install --no-cache-dir "/source[tensorrt,viewers]" "cuda-bindings<13" "numpy<2"
RUN useradd --uid 1000 --groups video --home-dir /data --create-home usct-edge
ENV PATH=/opt/usct-edge/bin:$PATH
USER usct-edge
WORKDIR /data
VOLUME /data
ENTRYPOINT ["usct-edge"]
CMD ["run", "--engine", "mux.plan"]
