set(version_1_manifest ${PROJECT_SOURCE_DIR}/tests/storage/stored/tiny=2F=C3=A9/00000001/manifest.json)

# Only a build for libFuzzer links these. Any other just lists them, for scripts/lint.
if(NOT STEPWELL_SANITIZE MATCHES fuzzer)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_library(stepwell_fuzz OBJECT EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(stepwell_fuzz PRIVATE stepwell_proto PkgConfig::JANSSON)
  target_compile_definitions(stepwell_fuzz PRIVATE VERSION_1_MANIFEST="${version_1_manifest}")
  return()
endif()

# Gives some of a library's sources, named from the top of the tree, a property.
function(stepwell_set_for library property value)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ${library} PROPERTY ${property} ${value})
endfunction()

# No target reaches these, so they are not compiled.
stepwell_set_for(stepwell_base HEADER_FILE_ONLY ON common/base/options.c)
stepwell_set_for(stepwell_kernels HEADER_FILE_ONLY ON
  kernels/check.c kernels/cpu/avx2.c kernels/cpu/avx512.c)
stepwell_set_for(stepwell_storage HEADER_FILE_ONLY ON storage/storage_service.c)
target_link_options(stepwell_kernels INTERFACE
  LINKER:--defsym=isa_avx2=isa_portable,--defsym=isa_avx512=isa_portable)
# The arithmetic is slow to compile, and parses nothing. Only its bounds need checking.
stepwell_set_for(stepwell_kernels COMPILE_OPTIONS "-O0;-fno-sanitize=fuzzer-no-link,undefined"
  kernels/cpu/portable.c)

add_library(stepwell_fuzz OBJECT edit.c entry_points.c fuzz.c redzones.c)
target_link_options(stepwell_fuzz INTERFACE LINKER:--wrap=protobuf_c_message_unpack)
target_link_libraries(stepwell_fuzz PUBLIC stepwell_model stepwell_no_cuda)
add_library(stepwell_inline_storage OBJECT
  inline_storage.c ${PROJECT_SOURCE_DIR}/tests/storage/memory_store.c)
target_link_libraries(stepwell_inline_storage PUBLIC stepwell_storage)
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
stepwell_add_fuzzer(difference PkgConfig::XXHASH)
stepwell_add_fuzzer(cluster
  stepwell_server_core stepwell_client_core stepwell_inline_storage stepwell_no_cuda)
target_sources(cluster_fuzz PRIVATE harness.c lenient_collective.c tamper.c trainers.c)
target_link_options(cluster_fuzz PRIVATE LINKER:--wrap=map_make,--wrap=status_set_invariant)

stepwell_add_fuzzer(checkpoint stepwell_inline_storage stepwell_no_cuda PkgConfig::JANSSON)
target_sources(checkpoint_fuzz PRIVATE
  manifest_mutate.c ${PROJECT_SOURCE_DIR}/client/cli/model_file.c)
target_compile_definitions(checkpoint_fuzz PRIVATE VERSION_1_MANIFEST="${version_1_manifest}")

stepwell_add_fuzzer(reflection stepwell_introspection)
stepwell_add_fuzzer(config stepwell_storage stepwell_no_cuda)
target_link_options(config_fuzz PRIVATE LINKER:--wrap=fopen)
