# Only a build for libFuzzer links these. Any other just lists them, for scripts/lint.
if(NOT STEPWELL_SANITIZE MATCHES fuzzer)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_library(stepwell_fuzz OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(stepwell_fuzz PRIVATE stepwell_proto PkgConfig::JANSSON)
  return()
endif()

add_library(stepwell_fuzz OBJECT edit.c fuzz.c)
target_link_libraries(stepwell_fuzz PUBLIC stepwell_common)
add_library(stepwell_shelf OBJECT shelf.c)
target_link_libraries(stepwell_shelf PUBLIC stepwell_storage)
add_custom_target(fuzzers)
# Coverage of the harness would only distract, and its comparisons are slow to trace.
file(GLOB sources *.c)
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)

# One libFuzzer program, from <name>_fuzz.c, linked to the given libraries.
function(stepwell_add_fuzzer name)
  add_executable(${name}_fuzz ${name}_fuzz.c)
  target_link_libraries(${name}_fuzz PRIVATE stepwell_fuzz ${ARGN})
  target_link_options(${name}_fuzz PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzz)
endfunction()

stepwell_add_fuzzer(message)
stepwell_add_fuzzer(cluster
  stepwell_server_core stepwell_client_core stepwell_shelf stepwell_no_cuda)
target_sources(cluster_fuzz PRIVATE actors.c huddle.c stage.c tap.c)
target_link_options(cluster_fuzz PRIVATE LINKER:--wrap=map_make)

stepwell_add_fuzzer(checkpoint stepwell_shelf stepwell_no_cuda PkgConfig::JANSSON)
target_sources(checkpoint_fuzz PRIVATE
  manifest_mutate.c ${PROJECT_SOURCE_DIR}/client/cli/model_file.c)

stepwell_add_fuzzer(reflection stepwell_introspection)
stepwell_add_fuzzer(config stepwell_storage stepwell_no_cuda)
target_link_options(config_fuzz PRIVATE LINKER:--wrap=fopen)
