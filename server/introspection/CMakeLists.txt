set(STEPWELL_GRPC_PROTO_DIR /usr/share/grpc-proto CACHE PATH
  "The folder that holds grpc/health and grpc/reflection from the grpc-proto project")
set(health grpc/health/v1/health.proto)
set(reflection grpc/reflection/v1/reflection.proto)
set(old_reflection grpc/reflection/v1alpha/reflection.proto)
if(NOT EXISTS ${STEPWELL_GRPC_PROTO_DIR}/${reflection})
  message(FATAL_ERROR "There is no ${reflection} in ${STEPWELL_GRPC_PROTO_DIR}. Install the "
    "grpc-proto package, or set STEPWELL_GRPC_PROTO_DIR to a copy of that project.")
endif()

# What reflection hands out: the files as they are published, comments and all.
file(GLOB served CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/stepwell/v1/*.proto)
foreach(file ${health} ${reflection} ${old_reflection})
  list(APPEND served ${STEPWELL_GRPC_PROTO_DIR}/${file})
endforeach()
add_custom_command(
  OUTPUT descriptors.c
  BYPRODUCTS descriptors.pb
  COMMAND ${PROTOC} -I ${PROJECT_SOURCE_DIR}/proto -I ${STEPWELL_GRPC_PROTO_DIR}
    --include_imports --include_source_info --descriptor_set_out=descriptors.pb ${served}
  COMMAND ${CMAKE_COMMAND} -D input=descriptors.pb -D output=descriptors.c -D name=DESCRIPTOR_SET
    -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${served} embed.cmake)

add_library(stepwell_introspection STATIC
  catalog.c health.c introspection.c reflection.c ${CMAKE_CURRENT_BINARY_DIR}/descriptors.c)
stepwell_add_proto(stepwell_introspection ${STEPWELL_GRPC_PROTO_DIR} ${health} health)
stepwell_add_proto(stepwell_introspection ${STEPWELL_GRPC_PROTO_DIR} ${reflection} reflection)
stepwell_add_proto(stepwell_introspection ${CMAKE_CURRENT_SOURCE_DIR} outline.proto outline)
target_link_libraries(stepwell_introspection PUBLIC stepwell_model)
