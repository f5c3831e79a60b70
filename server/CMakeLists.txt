file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core/*.c)
add_library(stepwell_server_core STATIC ${core_sources})
target_link_libraries(stepwell_server_core PUBLIC stepwell_kernels)

add_subdirectory(introspection)

add_executable(stepwell-server main.c doors.c events.c gate.c last_save.c metrics.c scout.c
  server.c settings.c tuning_log.c)
target_link_libraries(stepwell-server PRIVATE
  stepwell_server_core stepwell_storage stepwell_cuda stepwell_introspection PkgConfig::EVENT
  PkgConfig::JANSSON PkgConfig::XXHASH)
install(TARGETS stepwell-server)
