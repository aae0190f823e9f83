# Build it from the repository's root: docker build -f packaging/Dockerfile -t surefoot .
# docs/install.md says how to run it.

FROM rust:1-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:trixie-slim
# Mesa's drivers are for AMD's and Intel's cards. NVIDIA's container toolkit brings its own, which need libegl1 for Vulkan.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libegl1 libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --home-dir /data surefoot
COPY --from=build /source/target/release/surefoot /usr/local/bin/
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
USER surefoot
VOLUME /data
EXPOSE 8080
ENTRYPOINT ["surefoot"]
# Naming a host keeps up the guard against DNS rebinding, which is otherwise only for loopback.
CMD ["serve", "--host", "0.0.0.0", "--allow-host", "surefoot"]
