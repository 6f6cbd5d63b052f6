# An image of `static-dist serve` for CPUs. See docs/operations.md.
#   docker build --file=deploy/Dockerfile --build-context=data=/srv/shop --tag=static-dist .
# The folder `data` holds `index` and `model`. They are read to fill the compilation cache, and are not copied.
FROM python:3.12-slim AS installed

WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY launch launch
COPY sharding sharding
COPY static_dist static_dist
RUN python -m venv /opt/static-dist \
    && /opt/static-dist/bin/pip install --no-cache-dir ".[serve,models,tables]"

FROM python:3.12-slim

COPY --from=installed /opt/static-dist /opt/static-dist
ENV PATH=/opt/static-dist/bin:$PATH
# Without this, JAX keeps only the programs that took a second to compile.
ENV JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
RUN useradd --no-log-init --uid=10001 --home-dir=/tmp --no-create-home server \
    && install --directory --owner=server --mode=700 /cache
USER 10001

COPY deploy/serve.flags /etc/static-dist/serve.flags
RUN --mount=type=bind,from=data,target=/data \
    static-dist serve --flagfile=/etc/static-dist/serve.flags --compile_only

EXPOSE 8000
# With no token in that file, the server does not start.
ENTRYPOINT ["static-dist", "serve", "--flagfile=/etc/static-dist/serve.flags", "--host=0.0.0.0", "--token_file=/run/secrets/static-dist/token"]
