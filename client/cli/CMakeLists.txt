file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(stepwell_cli ${sources})
set_target_properties(stepwell_cli PROPERTIES OUTPUT_NAME stepwell)
target_link_libraries(stepwell_cli PRIVATE
  stepwell_grpc stepwell_storage stepwell_cuda PkgConfig::JANSSON)
install(TARGETS stepwell_cli)
