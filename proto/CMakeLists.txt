find_program(PROTOC protoc REQUIRED)

# Generates C for `file`, a path under `root`, into `target`, with C names that start with `prefix`.
# The options that do so go into a copy, so that the published .proto files need no import for them.
function(stepwell_add_proto target root file prefix)
  pkg_get_variable(PROTOBUF_C_INCLUDE_DIR libprotobuf-c includedir)
  set(out ${PROJECT_BINARY_DIR}/proto)
  file(READ ${root}/${file} source)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${root}/${file})
  file(CONFIGURE OUTPUT ${out}/${file} @ONLY CONTENT "@source@
import \"protobuf-c/protobuf-c.proto\";
option (pb_c_file) = {c_package: \"${prefix}\", const_strings: true, gen_pack_helpers: false};
")
  string(REGEX REPLACE "\\.proto$" ".pb-c" stem ${out}/${file})
  add_custom_command(
    OUTPUT ${stem}.c ${stem}.h
    COMMAND ${PROTOC} -I ${out} -I ${PROTOBUF_C_INCLUDE_DIR} --c_out=${out} ${file}
    DEPENDS ${out}/${file})
  set_source_files_properties(${stem}.c PROPERTIES COMPILE_OPTIONS -w)
  target_sources(${target} PRIVATE ${stem}.c)
  target_include_directories(${target} SYSTEM PUBLIC ${out})
  target_link_libraries(${target} PUBLIC PkgConfig::PROTOBUF_C)
endfunction()

add_library(stepwell_proto STATIC)
foreach(name model state training)
  stepwell_add_proto(stepwell_proto ${CMAKE_CURRENT_SOURCE_DIR} stepwell/v1/${name}.proto wire)
endforeach()
