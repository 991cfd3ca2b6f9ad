# DRIPGATE_TOKEN=$(openssl rand -hex 16) docker compose up
services:
  dripgate:
    build: .
    environment:
      REDIS_URL: redis://redis:6379
      DRIPGATE_TOKEN: ${DRIPGATE_TOKEN:?set it to the token that callers will send}
    # The folder and not the file, so that an editor's save is seen and reloads the rules.
    volumes: ["./examples:/etc/dripgate:ro"]
    ports: ["127.0.0.1:8081:8081"]
    depends_on: [redis]

  redis:
    image: redis:8
    command: [redis-server, --maxmemory-policy, noeviction, --appendonly, "yes"]
    volumes: ["buckets:/data"]

volumes:
  buckets:
