# Slipway for a trial on one machine; see docs/containers.md.
#
#   docker compose up                                             Postgres, the server and Jaeger
#   AGENT_KUBECONFIG=/path/to/file docker compose --profile agents up   and the three agents
#
# The server runs without TLS or tokens, so every port is published on loopback only, and
# Postgres's not at all.

x-slipway: &slipway
  image: ${SLIPWAY_IMAGE:-slipway:0.2.0}
  restart: unless-stopped
  stop_grace_period: 15s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-agent: &agent
  <<: *slipway
  profiles: [agents]
  user: ${AGENT_USER:-65532}
  depends_on:
    server: {condition: service_healthy}
  # Not ~/.kube/config by default: agents change the cluster that they are given.
  volumes:
    - {type: bind, source: "${AGENT_KUBECONFIG:-/dev/null}", target: /kubeconfig, read_only: true}

x-agent-environment: &agent-environment
  KUBECONFIG: /kubeconfig
  SLIPWAY_SERVER: http://server:7447
  SLIPWAY_CLUSTER: ${SLIPWAY_CLUSTER:-default}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

services:
  postgres:
    image: ${POSTGRES_IMAGE:-postgres:18}
    restart: unless-stopped
    environment:
      POSTGRES_USER: slipway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-slipway}
      POSTGRES_DB: slipway
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # By TCP: while the image sets up a new database, it answers on its socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=slipway]
      interval: 2s
      retries: 60

  server:
    <<: *slipway
    build: .
    command: [server, --insecure, --listen, "0.0.0.0:7447", --console-listen, "0.0.0.0:7448"]
    environment:
      SLIPWAY_DATABASE_URL: postgres://slipway@postgres/slipway
      PGPASSWORD: ${POSTGRES_PASSWORD:-slipway}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    ports:
      - 127.0.0.1:${SERVER_PORT:-7447}:7447
      - 127.0.0.1:${CONSOLE_PORT:-7448}:7448
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, slipway, get, clusters]
      interval: 5s
      retries: 24

  jaeger:
    image: ${JAEGER_IMAGE:-jaegertracing/jaeger:2.15.0}
    restart: unless-stopped
    ports:
      - 127.0.0.1:${JAEGER_PORT:-16686}:16686
      - 127.0.0.1:${OTLP_PORT:-4318}:4318

  scheduler:
    <<: *agent
    command: [agent, scheduler]
    environment: *agent-environment

  autoscaler:
    <<: *agent
    command: [agent, autoscaler]
    environment:
      <<: *agent-environment
      # Passed on from your shell, where set.
      AWS_REGION:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_ENDPOINT_URL:
      AWS_EC2_METADATA_DISABLED:

  canary:
    <<: *agent
    command: [agent, canary, --image, "${SLIPWAY_IMAGE:-slipway:0.2.0}"]
    environment: *agent-environment

volumes:
  postgres:
