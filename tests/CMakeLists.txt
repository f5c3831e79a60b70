pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# One cmocka program, from <name>_test.c in the calling folder, linked to the given libraries.
function(stepwell_add_test name)
  add_executable(${name}_test ${name}_test.c)
  target_link_libraries(${name}_test PRIVATE PkgConfig::CMOCKA ${ARGN})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# Sends the program's calls of these functions, from one file to another, to its own __wrap_<name>.
function(stepwell_wrap target)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

add_subdirectory(standin) # first, since the others may link it
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(storage)
# These run a whole cluster in one thread: minutes for ThreadSanitizer, and no race to find.
if(NOT STEPWELL_SANITIZE MATCHES thread)
  add_subdirectory(core)
  add_subdirectory(simulator)
endif()
