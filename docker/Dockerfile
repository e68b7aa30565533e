# Spark, Java and distnn, for every role in the cluster. Build it from the repository's root.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 distnn \
    && install --directory --owner distnn --group distnn /models \
    && install --directory --owner distnn --group distnn --mode 700 /home/distnn/.distnn-cluster

WORKDIR /opt/distnn
COPY README.md pyproject.toml setup.cfg ./
COPY distnn distnn
RUN pip install --no-cache-dir ".[images]" && rm -rf build distnn distnn.egg-info
COPY examples examples
COPY docker/entrypoint docker/entrypoint

USER distnn
WORKDIR /models
ENTRYPOINT ["/opt/distnn/docker/entrypoint"]
CMD ["quickstart"]
