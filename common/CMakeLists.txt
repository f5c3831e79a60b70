# Each library holds the folders of one layer. The cores link stepwell_model, and so no gRPC.
file(GLOB sources CONFIGURE_DEPENDS base/*.c shm/*.c)
add_library(stepwell_base STATIC ${sources})
target_link_libraries(stepwell_base PRIVATE Threads::Threads)

file(GLOB sources CONFIGURE_DEPENDS wire/*.c model/*.c)
add_library(stepwell_model STATIC ${sources})
target_link_libraries(stepwell_model PUBLIC stepwell_kernels stepwell_proto
  PRIVATE PkgConfig::JANSSON PkgConfig::XXHASH PkgConfig::ZSTD)

file(GLOB sources CONFIGURE_DEPENDS grpc/*.c process/*.c)
add_library(stepwell_grpc STATIC ${sources})
target_link_libraries(stepwell_grpc PUBLIC stepwell_model PRIVATE PkgConfig::GRPC Threads::Threads)
