FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates tzdata \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 65532 -g 65532 -m 700 /data
COPY --from=build /source/target/release/hookonce /usr/local/bin/
USER 65532:65532
ENV HOOKONCE_CONFIG=/etc/hookonce/hookonce.toml
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["hookonce"]
CMD ["serve"]
