# The lead's and the shard's cores do no I/O and link no gRPC, so tests run them in memory.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS lead/*.c shard/*.c shared/*.c)
add_library(stepwell_server_core STATIC ${core_sources})
target_link_libraries(stepwell_server_core PUBLIC stepwell_model)

add_subdirectory(introspection)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(stepwell-server ${sources})
target_link_libraries(stepwell-server PRIVATE
  stepwell_server_core stepwell_grpc stepwell_storage stepwell_cuda stepwell_introspection
  PkgConfig::EVENT PkgConfig::JANSSON PkgConfig::XXHASH)
install(TARGETS stepwell-server)
