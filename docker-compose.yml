# The distributed deployment on one host. Set the four secrets in .env first: see docs/deployment.md.
name: cinevox

x-urls: &urls
  CINEVOX_DATABASE_URL: postgresql://cinevox:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/cinevox
  CINEVOX_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  CINEVOX_STORE_URL: s3://cinevox:${S3_SECRET:?set it in .env}@cinevox?endpoint=http://seaweedfs:8333

x-model-policy: &model-policy
  CINEVOX_ALLOWED_REPOSITORIES: ${CINEVOX_ALLOWED_REPOSITORIES:-}
  CINEVOX_MAX_MODEL_BYTES: ${CINEVOX_MAX_MODEL_BYTES:-}

x-application: &application
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  migrate:
    build: .
    command: [cinevox, migrate]
    environment: *urls
    restart: on-failure:5
    depends_on:
      postgres: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}

  gateway:
    <<: *application
    command: [cinevox, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: [*urls, *model-policy]
      CINEVOX_API_KEY: ${CINEVOX_API_KEY:?set it in .env}
      CINEVOX_ALLOWED_ORIGINS: ${CINEVOX_ALLOWED_ORIGINS:-}
    ports: ["${CINEVOX_LISTEN:-127.0.0.1:8000}:8000"]
    volumes: ["gateway:/data", "weights:/weights"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s

  worker:
    <<: *application
    command: [cinevox, worker]
    environment:
      <<: [*urls, *model-policy]
      CINEVOX_QUEUES: ${CINEVOX_CPU_QUEUES:-network,algebra}
    volumes: ["weights:/weights"]

  gpu-worker:
    <<: *application
    profiles: [gpu]
    build: {context: ., dockerfile: Dockerfile.gpu}
    command: [cinevox, worker]
    environment:
      <<: [*urls, *model-policy]
    volumes: ["weights:/weights"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${CINEVOX_GPU:-0}"], capabilities: [gpu]}]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: cinevox
      POSTGRES_DB: cinevox
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    # A major version cannot open another's files: see CHANGELOG.md for the upgrade.
    volumes: ["postgres-18:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, cinevox]
      interval: 3s
      retries: 20

  redis:
    image: redis:8
    restart: unless-stopped
    # Persistence is off: the job table is authoritative, and lost messages are republished.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 3s
      retries: 20

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed]
    # The filer serves objects without credentials, so every port except S3 binds to loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.port=9333
      # With the default gRPC port, 4.18 redirects its own clients, which can start a busy loop.
      - -master.port.grpc=9334
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8080
      - -volume.max=0
      - -filer.port=8888
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: cinevox
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in .env}
    volumes: ["objects:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 3s
      retries: 40

volumes:
  gateway:
  objects:
  postgres-18:
  weights:
