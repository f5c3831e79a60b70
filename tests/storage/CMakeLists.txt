add_library(storage_rig STATIC rig.c)
target_link_libraries(storage_rig PUBLIC stepwell_storage PkgConfig::CMOCKA)

file(GLOB tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.c)
foreach(test ${tests})
  string(REPLACE _test.c "" name ${test})
  stepwell_add_test(${name} storage_rig PkgConfig::JANSSON)
  target_compile_definitions(${name}_test PRIVATE HERE="${CMAKE_CURRENT_SOURCE_DIR}")
endforeach()
stepwell_wrap(sweep_test write fsync rename read malloc calloc reallocarray)

add_executable(bucket_check bucket_check.c)
target_link_libraries(bucket_check PRIVATE storage_rig)
set_target_properties(bucket_check PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
