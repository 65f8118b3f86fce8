# kxlab with every tool that it needs, for hosts other than Debian and Ubuntu.
# docs/install.md has the commands that build and run it.
FROM docker.io/mambaorg/micromamba:2.9.0 AS micromamba

FROM debian:13

# Set-up installs GCC 16 from conda-forge with micromamba, and Python 3.15 with uv. Both go
# under /opt, so that any user of the container can run them. Debian supplies the cross
# compilers, QEMU, sparse and its newest clang.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY . /opt/kxlab
RUN XDG_CACHE_HOME=/opt/cache UV_PYTHON_INSTALL_DIR=/opt/python MAMBA_ROOT_PREFIX=/tmp/mamba \
        /opt/kxlab/ci/just setup && \
    rm -rf /var/lib/apt/lists/* /opt/cache/uv /tmp/mamba

ENV PATH=$PATH:/opt/cache/kxlab/tools/bin
ENV KXLAB_CACHE=/cache
VOLUME /cache
WORKDIR /src
ENTRYPOINT ["/opt/kxlab/.venv/bin/kxlab"]
CMD ["doctor"]
