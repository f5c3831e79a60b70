pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(stepwell_storage STATIC ${sources})
target_link_libraries(stepwell_storage PUBLIC stepwell_model
  PRIVATE PkgConfig::JANSSON PkgConfig::XXHASH PkgConfig::YAML Threads::Threads)
