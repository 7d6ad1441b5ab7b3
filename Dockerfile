FROM mambaorg/micromamba:2

COPY environment.yml /tmp/environment.yml
RUN micromamba install --yes --name base --file /tmp/environment.yml \
    && micromamba clean --yes --all
ENV PATH=/opt/conda/bin:$PATH

COPY --chown=$MAMBA_USER . /tmp/lsqfront
RUN pip install --no-cache-dir "/tmp/lsqfront[cluster]" && rm -r /tmp/lsqfront
# Compiles the kernels now, so that a new container starts quickly.
RUN python -c "from lsqfront_server.engine import Engine; Engine().warm_up()"

USER $MAMBA_USER
# Off loopback, the server starts only with LSQFRONT_TOKEN or LSQFRONT_ALLOW_ANONYMOUS=1.
ENV LSQFRONT_LISTEN=0.0.0.0:50051
EXPOSE 50051
HEALTHCHECK --interval=15s --timeout=10s --start-period=180s CMD ["lsqfront", "serve", "--check"]
CMD ["lsqfront", "serve"]
