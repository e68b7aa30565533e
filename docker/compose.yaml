# A Spark cluster on one machine. docs/docker.md shows how to use it.
name: distnn

x-node: &node
  image: distnn-spark
  pull_policy: never # It is built here; a registry's image of that name would be a stranger's.
  init: true
  volumes:
    - models:/models
    - secret:/home/distnn/.distnn-cluster
    - type: bind
      source: ${DISTNN_DATA:-../examples}
      target: /data
      read_only: true

x-patience: &patience
  interval: 5s
  timeout: 5s
  start_period: 60s

services:
  master:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [master]
    ports:
      - 127.0.0.1:8080:8080
    healthcheck:
      <<: *patience
      test: [CMD, /opt/distnn/docker/entrypoint, check-master]

  worker:
    <<: *node
    command: [worker]
    environment:
      SPARK_WORKER_CORES: ${WORKER_CORES:-1}
      SPARK_WORKER_MEMORY: ${WORKER_MEMORY:-1g}
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      master:
        condition: service_healthy
    healthcheck:
      <<: *patience
      test: [CMD, /opt/distnn/docker/entrypoint, check-worker]

  job:
    <<: *node
    command: [quickstart]
    environment:
      SPARK_WORKER_MEMORY: ${WORKER_MEMORY:-1g}
    ports:
      - 127.0.0.1:4040:4040
    depends_on:
      worker:
        condition: service_healthy

volumes:
  models:
  secret:
