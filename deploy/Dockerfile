# stepwell-server and the stepwell program, for CPU shards. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag stepwell .
#   docker run --publish 127.0.0.1:7470:7470 stepwell --insecure

FROM debian:12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends \
        gcc libc6-dev cmake ninja-build pkg-config \
        grpc-proto libgrpc-dev libevent-dev libjansson-dev libxxhash-dev libyaml-dev \
        libprotobuf-c-dev libprotobuf-dev protobuf-c-compiler protobuf-compiler
WORKDIR /source
COPY CMakeLists.txt ./
COPY proto proto
COPY common common
COPY kernels kernels
COPY storage storage
COPY server server
COPY client client
RUN cmake -S . -B /build -G Ninja -DCMAKE_BUILD_TYPE=Release \
    && cmake --build /build \
    && cmake --install /build --prefix /stepwell --strip

FROM debian:12-slim
RUN apt-get update && apt-get install --yes --no-install-recommends \
        libgrpc29 libevent-core-2.1-7 libevent-extra-2.1-7 libjansson4 libprotobuf-c1 libxxhash0 libyaml-0-2 \
        ca-certificates rclone \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /stepwell/bin/ /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# The server refuses this address until whoever runs it agrees, with --insecure.
ENV STEPWELL_LISTEN=0.0.0.0:7470
EXPOSE 7470
ENTRYPOINT ["stepwell-server"]
