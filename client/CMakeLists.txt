file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(stepwell_client_core STATIC ${core_sources})
target_link_libraries(stepwell_client_core PUBLIC stepwell_kernels)

add_library(stepwell SHARED api.c config.c driver.c)
add_library(stepwell::stepwell ALIAS stepwell)
target_include_directories(stepwell PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(stepwell PRIVATE stepwell_client_core Threads::Threads)
# nodelete: gRPC's threads may return lent memory, and so run this code, after a dlclose.
target_link_options(stepwell PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:-z,nodelete)
set_target_properties(stepwell PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

add_subdirectory(cli)
add_subdirectory(cmake)
if(SKBUILD)
  add_subdirectory(python)
endif()
