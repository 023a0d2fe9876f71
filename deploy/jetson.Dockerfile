# BASE must match the board's Jetson Linux, which /etc/nv_tegra_release gives. r36.4 is JetPack 6.1 and 6.2.
# For JetPack 7, pass an image that holds its TensorRT as BASE, and EXTRAS=jetpack7,viewers.
ARG BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0
FROM ${BASE}
ARG EXTRAS=jetpack6,viewers
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc python3-dev python3-libnvinfer python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
# The environment sees JetPack's own TensorRT. JetPack 6's pip would also see the system's old setuptools.
RUN python3 -m venv --system-site-packages /opt/usct-edge \
    && /opt/usct-edge/bin/pip install --no-cache-dir --upgrade pip \
    && /opt/usct-edge/bin/pip install --no-cache-dir "/source[${EXTRAS}]"
# JetPack 7's Ubuntu already has a user 1000.
RUN useradd --non-unique --uid 1000 --groups video --home-dir /data --create-home usct-edge
ENV PATH=/opt/usct-edge/bin:$PATH
USER usct-edge
WORKDIR /data
VOLUME /data
ENTRYPOINT ["usct-edge"]
CMD ["run", "--engine", "mux.plan"]
