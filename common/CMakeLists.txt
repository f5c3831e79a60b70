file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(stepwell_common STATIC ${sources})
target_link_libraries(stepwell_common PUBLIC stepwell_proto
  PRIVATE PkgConfig::GRPC PkgConfig::JANSSON Threads::Threads)
