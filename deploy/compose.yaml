# A cluster and an S3 server on one machine, for trying things out. Its own network has no TLS.
#
#   export S3_SECRET=$(openssl rand -hex 16) DREDGE_HTTP_TOKEN=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --detach
#   docker compose -f deploy/compose.yaml run --rm client sql "CREATE TABLE t AS SELECT * FROM range(1000)"
#
# The dashboard is at http://localhost:8080.
name: dredge

x-storage: &storage
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_REGION: us-east-1
  AWS_ACCESS_KEY_ID: dredge
  AWS_SECRET_ACCESS_KEY: &secret ${S3_SECRET:?set it to at least 8 characters}

x-dredge: &dredge
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true

x-worker: &worker
  <<: *dredge
  environment:
    <<: *storage
    DREDGE_COORDINATOR: http://coordinator:7878
  mem_limit: 2g
  restart: unless-stopped
  depends_on: [coordinator]

services:
  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    # A folder is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/lake && exec minio server /data --address minio:9000]
    environment:
      MINIO_ROOT_USER: dredge
      MINIO_ROOT_PASSWORD: *secret
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [lake:/data]
    ports: [127.0.0.1:9000:9000]

  coordinator:
    <<: *dredge
    command: [coordinator, --listen=coordinator:7878, --http=coordinator:8080, --insecure, --allow-path=s3://lake]
    environment:
      <<: *storage
      DREDGE_HTTP_TOKEN: ${DREDGE_HTTP_TOKEN:?set it to at least 16 characters}
    mem_limit: 2g
    restart: unless-stopped
    ports: [127.0.0.1:8080:8080]
    depends_on: [minio]

  # Each listens on its own name, which is how the others find its shuffle files.
  worker-1:
    <<: *worker
    command: [worker, --listen=worker-1:7879, --insecure]

  worker-2:
    <<: *worker
    command: [worker, --listen=worker-2:7879, --insecure]

  client:
    <<: *dredge
    profiles: [client]
    environment:
      DREDGE_COORDINATOR: http://coordinator:7878
      DREDGE_WAREHOUSE: s3://lake
    depends_on: [worker-1, worker-2]

volumes:
  lake:
