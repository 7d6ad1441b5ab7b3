# One machine:  LSQFRONT_TOKEN=... docker compose up server
# On Dask:      LSQFRONT_TOKEN=... docker compose --profile cluster up --scale worker=4 front worker
name: lsqfront

x-container: &container
  build: .
  user: mambauser
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *container
  environment:
    LSQFRONT_TOKEN: ${LSQFRONT_TOKEN:?set LSQFRONT_TOKEN to a long random secret}
  healthcheck:
    test: [CMD, lsqfront, serve, --check]
    interval: 15s
    timeout: 10s
    start_period: 180s
  stop_grace_period: 40s # Longer than the server's drain.

# Whoever reaches a Dask port can run code there, so none is published.
x-dask: &dask
  <<: *container
  profiles: [cluster]
  networks: [dask]
  healthcheck:
    disable: true # The image's check asks for a gRPC server.

services:
  server:
    <<: *server
    ports: ["127.0.0.1:50051:50051"]

  front:
    <<: *server
    profiles: [cluster]
    command: lsqfront serve --scheduler tcp://scheduler:8786
    ports: ["127.0.0.1:50052:50051"]
    networks: [default, dask]
    depends_on: [scheduler, worker]

  scheduler:
    <<: *dask
    command: dask scheduler --host scheduler --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0

  worker:
    <<: *dask
    command: dask worker tcp://scheduler:8786 --nthreads 1 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]

networks:
  dask:
    internal: true
