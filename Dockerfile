FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# It has the C library and the root certificates, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/dripgate /usr/local/bin/dripgate
COPY examples/limits.toml /etc/dripgate/limits.toml
ENV DRIPGATE_RULES=/etc/dripgate/limits.toml DRIPGATE_CONTROL=0.0.0.0:8081
EXPOSE 8080 8081
ENTRYPOINT ["dripgate"]
CMD ["serve"]
