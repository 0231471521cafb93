# One machine: LangGraph server, its Postgres and Redis, and Qdrant. See docs/deployment.md.
name: recall-agent

services:
  agent:
    build: .
    restart: unless-stopped
    # The server gives runs in progress 180 s to finish. Docker's default kills it after 10 s.
    stop_grace_period: 200s
    # Put a proxy with TLS in front of this port.
    ports: ["127.0.0.1:8123:8000"]
    env_file: .env
    environment:
      DATABASE_URI: postgres://langgraph:${POSTGRES_PASSWORD:?Set it in .env}@postgres:5432/langgraph?sslmode=disable
      # Unless this is set, a LangSmith key makes the server send every conversation there.
      LANGSMITH_TRACING: ${LANGSMITH_TRACING:-false}
      REDIS_URI: redis://redis:6379
      QDRANT_URL: http://qdrant:6333
      QDRANT_API_KEY: ${QDRANT_API_KEY:?Set it in .env}
    depends_on:
      postgres: { condition: service_healthy }
      redis: { condition: service_healthy }
      qdrant: { condition: service_healthy }

  qdrant:
    # Qdrant migrates its storage one minor version at a time. See CHANGELOG.md.
    image: qdrant/qdrant:v1.21.0
    restart: unless-stopped
    environment:
      QDRANT__SERVICE__API_KEY: ${QDRANT_API_KEY:?Set it in .env}
      QDRANT__TELEMETRY_DISABLED: "true"
    volumes: ["memories:/qdrant/storage", "snapshots:/qdrant/snapshots"]
    ulimits:
      nofile: 65536
    healthcheck:
      # The image has no curl.
      test: ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/6333"]
      interval: 5s
      start_period: 5m

  postgres:
    image: pgvector/pgvector:pg16
    restart: unless-stopped
    environment:
      POSTGRES_USER: langgraph
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["threads:/var/lib/postgresql/data"]
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "langgraph"]
      interval: 5s
      start_period: 1m

  redis:
    image: redis:6
    # It relays streamed conversations, which must not outlive a deletion in a snapshot.
    command: ["redis-server", "--save", "", "--appendonly", "no"]
    tmpfs: /data
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 5s

volumes:
  memories:
  snapshots:
  threads:
