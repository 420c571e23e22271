# docs/deployment.md says how to run this image.

FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo install --locked --path . --root /out

FROM debian:trixie-slim
RUN groupadd --gid 10001 shardmq \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/shardmq --shell /usr/sbin/nologin shardmq \
    && install --directory --owner shardmq --group shardmq --mode 0700 /var/lib/shardmq
COPY --from=build /out/bin/shardmq /usr/local/bin/

# Numbers, so that Kubernetes can see that this is not root.
USER 10001:10001
# The default data folder is in here.
WORKDIR /var/lib/shardmq
VOLUME /var/lib/shardmq

# guest logs in only from loopback, so set SHARDMQ_DEFAULT_USER and SHARDMQ_DEFAULT_PASSWORD on the first run.
ENV SHARDMQ_LISTEN=0.0.0.0:5672 \
    SHARDMQ_HTTP=0.0.0.0:15672
EXPOSE 5672 15672

ENTRYPOINT ["shardmq"]
CMD ["serve"]
